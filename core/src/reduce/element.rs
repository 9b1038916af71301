use half::{bf16, f16};

use super::DataType;

/// A Rust type that collectives can carry and reduce.
pub trait Element: bytemuck::Pod + Send + Sync + sealed::Sealed {
    /// The type's name at run time.
    const TYPE: DataType;
}

mod sealed {
    pub trait Sealed {}
}

macro_rules! elements {
    ($($rust:ty => $name:ident),+) => {$(
        impl sealed::Sealed for $rust {}

        impl Element for $rust {
            const TYPE: DataType = DataType::$name;
        }
    )+};
}

elements!(i8 => I8, i16 => I16, i32 => I32, i64 => I64);
elements!(u8 => U8, u16 => U16, u32 => U32, u64 => U64);
elements!(f16 => F16, bf16 => Bf16, f32 => F32, f64 => F64);
