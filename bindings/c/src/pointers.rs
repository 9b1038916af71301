//! Checked access to what the caller points at. Each function needs its pointer to be null or valid.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;

use outrigger::{Error, Result};

use crate::status::invalid;

/// No struct will grow this large, so such a size was never set.
const MAX_STRUCT_BYTES: usize = 4096;

/// A struct that later versions may extend.
///
/// # Safety
///
/// It starts with its size as a `usize`, has no padding, and is valid whatever its bytes.
pub(crate) unsafe trait Growing: Copy {
    /// Its size in the first release, which never changes.
    const FIRST_BYTES: usize;
}

#[inline]
pub(crate) unsafe fn given<'a, T>(pointer: *const T, name: &str) -> Result<&'a T> {
    check(pointer, name)?;
    // SAFETY: it is not null, so the caller vouches for it.
    Ok(unsafe { &*pointer })
}

/// A place for a result, which holds `unset` until there is one.
pub(crate) unsafe fn result<'a, T>(pointer: *mut T, name: &str, unset: T) -> Result<&'a mut T> {
    check(pointer, name)?;
    // SAFETY: as for `given`.
    Ok(unsafe { &mut *pointer.cast::<MaybeUninit<T>>() }.write(unset))
}

pub(crate) unsafe fn array<'a, T>(pointer: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    check(pointer, name)?;
    // SAFETY: as for `given`.
    Ok(unsafe { std::slice::from_raw_parts(pointer, len) })
}

pub(crate) unsafe fn text<'a>(pointer: *const c_char, name: &str) -> Result<&'a CStr> {
    check(pointer, name)?;
    // SAFETY: as for `given`.
    Ok(unsafe { CStr::from_ptr(pointer) })
}

/// A copy of the caller's struct. Fields that its header lacked are zero, and those that this library
/// lacks must be.
#[inline(never)]
pub(crate) unsafe fn read_struct<T: Growing>(pointer: *const T, name: &str) -> Result<T> {
    // SAFETY: the struct holds as many bytes as it says, and any bytes are a `T`.
    unsafe {
        let bytes = std::slice::from_raw_parts(pointer.cast::<u8>(), struct_size(pointer, name)?);
        let (known, unknown) = bytes.split_at(bytes.len().min(size_of::<T>()));
        if unknown.iter().any(|&byte| byte != 0) {
            let version = env!("CARGO_PKG_VERSION");
            return Err(invalid(format_args!("{name} sets a field that version {version} lacks")));
        }
        let mut copy = MaybeUninit::<T>::zeroed();
        copy.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(known.as_ptr(), known.len());
        Ok(copy.assume_init())
    }
}

/// The same, but a struct of this library's own size is used where it lies. Another goes in `copy`.
#[inline(always)]
pub(crate) unsafe fn borrow_struct<'a, T: Growing>(
    pointer: *const T,
    name: &str,
    copy: &'a mut MaybeUninit<T>,
) -> Result<&'a T> {
    // SAFETY: as for `read_struct`.
    unsafe {
        match !pointer.is_null()
            && pointer.is_aligned()
            && *pointer.cast::<usize>() == size_of::<T>()
        {
            true => Ok(&*pointer),
            false => Ok(copy.write(read_struct(pointer, name)?)),
        }
    }
}

/// Fills the caller's struct, but for its size. Fields that this library lacks become zero.
pub(crate) unsafe fn write_struct<T: Growing>(pointer: *mut T, name: &str, value: T) -> Result<()> {
    // SAFETY: the struct holds as many bytes as it says.
    unsafe {
        let (bytes, size) = (pointer.cast::<u8>(), struct_size(pointer, name)?);
        bytes.write_bytes(0, size);
        bytes.copy_from_nonoverlapping((&raw const value).cast(), size.min(size_of::<T>()));
        pointer.cast::<usize>().write(size);
    }
    Ok(())
}

#[inline]
unsafe fn struct_size<T: Growing>(pointer: *const T, name: &str) -> Result<usize> {
    // SAFETY: every version of the struct starts with its size.
    match *unsafe { given(pointer.cast::<usize>(), name) }? {
        size if (T::FIRST_BYTES..=MAX_STRUCT_BYTES).contains(&size) => Ok(size),
        size => Err(invalid(format_args!("{name}->struct_size is {size}; set it to its sizeof"))),
    }
}

#[inline]
fn check<T>(pointer: *const T, name: &str) -> Result<()> {
    #[cold]
    fn unfit(name: &str, is_null: bool) -> Error {
        invalid(format_args!("{name} is {}", if is_null { "null" } else { "misaligned" }))
    }
    match pointer.is_null() || !pointer.is_aligned() {
        true => Err(unfit(name, pointer.is_null())),
        false => Ok(()),
    }
}
