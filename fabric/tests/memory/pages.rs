//! Compares what a region reports with `/proc/self/smaps`. The ignored tests are run by the
//! `huge-pages` stage of `scripts/test`.

use std::fs;
use std::sync::Arc;

use outrigger_core::memory::RegionId;
use outrigger_fabric::memory::{Pages, Region};

use crate::alone::alone;
use crate::{MIB, bytes};

/// The entry in `smaps` for the mapping that holds a region.
struct Smaps(Vec<String>);

impl Smaps {
    fn of(region: &Region) -> Self {
        let address = region.view().address.addr();
        let holds = |line: &str| {
            let (start, end) = line.split(' ').next()?.split_once('-')?;
            let [start, end] = [start, end].map(|hex| usize::from_str_radix(hex, 16).ok());
            Some((start?..end?).contains(&address))
        };
        let all = fs::read_to_string("/proc/self/smaps").unwrap();
        let entry = all.lines().skip_while(|line| holds(line) != Some(true));
        Self(entry.take_while(|line| holds(line) != Some(false)).map(str::to_owned).collect())
    }

    fn value(&self, name: &str) -> &str {
        self.0.iter().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap().trim()
    }

    fn bytes(&self, name: &str) -> usize {
        self.value(name).trim_end_matches(" kB").parse::<usize>().unwrap() << 10
    }
}

/// Checks a region's report against the kernel's.
fn confirm(region: &Region) {
    let (smaps, len) = (Smaps::of(region), region.view().len());
    let sum = |names: [&str; 2]| names.map(|name| smaps.bytes(name)).iter().sum::<usize>();
    let reserved = sum(["Shared_Hugetlb", "Private_Hugetlb"]);
    let transparent = sum(["ShmemPmdMapped", "AnonHugePages"]);
    let (pages, pinned, locked) = (region.pages(), region.is_pinned(), smaps.bytes("Locked"));
    eprintln!(
        "{len} bytes on {pages}, pinned {pinned}; smaps: hugetlb {reserved}, transparent \
         {transparent}, locked {locked}, flags {}",
        smaps.value("VmFlags")
    );
    if pages == Pages::Huge {
        // The kernel cannot swap these, and never counts them as locked.
        assert!(reserved >= len && pinned);
    } else {
        assert!(reserved == 0 && smaps.bytes("Rss") >= len);
        assert!(pages == Pages::Plain || transparent >= len);
        assert_eq!(locked >= len, pinned);
    }
    assert!(bytes(region.view()).iter().step_by(509).all(|&byte| byte == 0));
}

fn shared_and_local(len: usize) -> [Arc<Region>; 2] {
    let regions = [Region::shared(len).unwrap(), Region::local(len).unwrap()];
    regions.iter().for_each(|region| confirm(region));
    regions
}

/// What `body` logs.
pub fn logged(body: impl FnOnce()) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_writer(file.reopen().unwrap()).finish();
    tracing::subscriber::with_default(subscriber, body);
    fs::read_to_string(file.path()).unwrap()
}

fn meminfo(name: &str) -> usize {
    Smaps(fs::read_to_string("/proc/meminfo").unwrap().lines().map(str::to_owned).collect())
        .value(name)
        .trim_end_matches(" kB")
        .parse()
        .unwrap()
}

#[test]
fn a_region_reports_the_pages_that_it_has() {
    alone(|| {
        assert!(shared_and_local(100).iter().all(|region| region.pages() == Pages::Plain));
        shared_and_local(4 * MIB);
    });
}

#[test]
#[ignore = "needs four free huge pages"]
fn with_huge_pages_reserved_regions_use_them_until_they_run_out() {
    let page = meminfo("Hugepagesize") << 10;
    let regions = shared_and_local(2 * page);
    assert!(regions.iter().all(|region| region.pages() == Pages::Huge));
    let too_many = (meminfo("HugePages_Free") + 1) * page;
    assert!(shared_and_local(too_many).iter().all(|region| region.pages() != Pages::Huge));
}

#[test]
#[ignore = "needs no free huge page, and 4 MiB of locked memory"]
fn with_none_reserved_regions_fall_back_locked_and_say_so_once() {
    let log = logged(|| {
        for region in shared_and_local(2 * MIB) {
            assert!(region.pages() != Pages::Huge && region.is_pinned());
        }
    });
    eprint!("{log}");
    assert_eq!(log.matches("sysctl vm.nr_hugepages").count(), 1);
}

#[test]
#[ignore = "needs memory policies, which containers forbid"]
fn a_region_prefers_its_node_unless_the_user_has_a_policy() {
    let policy = |node| {
        let region = Region::local_on(MIB, node).unwrap();
        bytes(region.view()).fill(1);
        let (mut mode, address, of_address) = (-1, region.view().address, 2usize);
        // SAFETY: it writes only `mode`.
        unsafe {
            libc::syscall(
                libc::SYS_get_mempolicy,
                &raw mut mode,
                0usize,
                0usize,
                address,
                of_address,
            )
        };
        mode
    };
    assert_eq!(policy(None), libc::MPOL_DEFAULT);
    assert_eq!(policy(Some(0)), libc::MPOL_PREFERRED);
    assert_eq!([1023, u32::MAX].map(|absent| policy(Some(absent))), [libc::MPOL_DEFAULT; 2]);
    // SAFETY: it reads one word, and affects only this test's thread.
    unsafe { libc::syscall(libc::SYS_set_mempolicy, libc::MPOL_INTERLEAVE, &1u64, 64usize) };
    assert_eq!(policy(Some(0)), libc::MPOL_DEFAULT);
}

#[test]
fn a_regions_id_says_whether_a_peer_can_map_it() {
    let regions = [Region::shared(1), Region::local(1)].map(Result::unwrap);
    assert_eq!(regions.map(|it| it.id().0 & RegionId::UNMAPPABLE == 0), [true, false]);
}
