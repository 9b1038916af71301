//! A rank's count of its calls, kept where its machine's other ranks can read it while it is
//! stopped.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::MmapRaw;
use rustix::fs::{MemfdFlags, Mode, OFlags, SealFlags, fcntl_add_seals, memfd_create};

use crate::connect::Contact;
use crate::{Context, ErrorKind, Result};

pub struct Tally {
    mapping: MmapRaw,
    /// Readers find it among this process's open files.
    _file: File,
}

impl Tally {
    /// A count of zero for the rank that has this contact.
    pub fn new(owner: &Contact) -> Result<Self> {
        let create = || {
            let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
            let file = File::from(memfd_create(name(owner), flags)?);
            // Writing allocates the page now, when a shortage is still an error and not a signal.
            file.write_all_at(&0u64.to_ne_bytes(), 0)?;
            fcntl_add_seals(&file, SealFlags::SHRINK)?;
            std::io::Result::Ok(Self { mapping: MmapRaw::map_raw(&file)?, _file: file })
        };
        create().context(ErrorKind::System, "cannot create a shared counter")
    }

    #[inline]
    pub fn set(&self, calls: u64) {
        self.word().store(calls, Ordering::Relaxed);
    }

    pub fn get(&self) -> u64 {
        self.word().load(Ordering::Relaxed)
    }

    /// Another rank's count, if its process can be seen from here.
    pub fn read(owner: &Contact) -> Option<u64> {
        let name = format!("/memfd:{} (deleted)", name(owner));
        let files = fs::read_dir(format!("/proc/{}/fd", owner.process)).ok()?;
        let mut paths = files.flatten().map(|entry| entry.path());
        let path =
            paths.find(|path| fs::read_link(path).is_ok_and(|to| to.as_os_str() == &*name))?;
        let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let mut word = [0; 8];
        let file = File::from(rustix::fs::open(path, flags, Mode::empty()).ok()?);
        file.read_exact_at(&mut word, 0).ok().map(|()| u64::from_ne_bytes(word))
    }

    #[inline]
    fn word(&self) -> &AtomicU64 {
        // SAFETY: the mapping is page-aligned, sealed at 8 bytes or more, lives as long as `self`,
        // and is reached only through this atomic.
        unsafe { AtomicU64::from_ptr(self.mapping.as_mut_ptr().cast()) }
    }
}

fn name(owner: &Contact) -> String {
    format!("outrigger-calls-{:016x}", owner.id)
}
