//! Works out how much of the CPU's cache a rank can count on.

use std::cmp::Reverse;
use std::fs;
use std::path::Path;
use std::sync::{LazyLock, Mutex};

use outrigger_core::config::parse_size;
use outrigger_core::copy;

use crate::lock;

/// A guest is told of a whole last-level cache, which it shares with cores that it cannot see. No core
/// gains from more of one than this.
const MOST_SHARE_BYTES: usize = 32 << 20;

/// The machine's caches. Those of one level are taken to be alike.
#[derive(Debug, PartialEq, Eq)]
struct Caches {
    /// The size of the largest that a core has to itself.
    core_bytes: usize,
    /// The size of a last-level cache, and how many there are.
    last_bytes: usize,
    count: usize,
}

/// Notes that at least `ranks` run on this machine. A subgroup has fewer ranks here than its job, and
/// the others still use the cache, so the largest number holds.
pub(crate) fn share_cache_among(ranks: usize) {
    static CACHES: LazyLock<Option<Caches>> =
        LazyLock::new(|| Caches::read(Path::new("/sys/devices/system/cpu")));
    static MOST_RANKS: Mutex<usize> = Mutex::new(1);
    let mut most = lock(&MOST_RANKS);
    *most = ranks.max(*most);
    CACHES.iter().for_each(|caches| copy::set_caches(caches.core_bytes, caches.share(*most)));
}

impl Caches {
    fn read(cpus: &Path) -> Option<Self> {
        let text = |folder: &Path, file| fs::read_to_string(folder.join(file)).ok();
        let levels = fs::read_dir(cpus.join("cpu0/cache")).ok()?.flatten().filter_map(|entry| {
            let bytes = usize::try_from(parse_size(&text(&entry.path(), "size")?).ok()?).ok()?;
            Some((bytes, count_cpus(&text(&entry.path(), "shared_cpu_list")?)?))
        });
        let levels = Vec::from_iter(levels);
        let (core_bytes, _) =
            *levels.iter().min_by_key(|&&(bytes, cpus)| (cpus, Reverse(bytes)))?;
        let (last_bytes, sharers) = *levels.iter().max()?;
        let count = count_cpus(&text(cpus, "online")?)?.div_ceil(sharers);
        Some(Self { core_bytes, last_bytes, count })
    }

    /// Launchers and the kernel both spread ranks over the caches.
    fn share(&self, ranks: usize) -> usize {
        (self.last_bytes / ranks.div_ceil(self.count)).min(MOST_SHARE_BYTES)
    }
}

/// How many CPUs a list such as `0-7,64-71` names.
fn count_cpus(list: &str) -> Option<usize> {
    let count = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(usize::from(last.parse::<u16>().ok()?.checked_sub(first.parse().ok()?)?) + 1)
    };
    list.trim().split(',').map(count).sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn machine(online: &str, levels: &[(&str, &str)]) -> Option<Caches> {
        let cpus = tempfile::tempdir().unwrap();
        fs::write(cpus.path().join("online"), online).unwrap();
        for (index, (size, sharers)) in levels.iter().enumerate() {
            let level = cpus.path().join(format!("cpu0/cache/index{index}"));
            fs::create_dir_all(&level).unwrap();
            fs::write(level.join("size"), size).unwrap();
            fs::write(level.join("shared_cpu_list"), sharers).unwrap();
        }
        Caches::read(cpus.path())
    }

    #[test]
    fn a_rank_shares_only_the_cache_of_its_own_die() {
        let levels = [("32K\n", "0,64\n"), ("32768K\n", "0-7,64-71\n"), ("512K\n", "0,64\n")];
        let server = machine("0-127\n", &levels).unwrap();
        assert_eq!(server, Caches { core_bytes: 512 << 10, last_bytes: 32 << 20, count: 8 });
        assert_eq!([2, 8, 9, 64].map(|ranks| server.share(ranks) >> 20), [32, 32, 16, 4]);
    }

    #[test]
    fn a_small_guest_does_not_count_on_its_whole_server() {
        let guest = machine("0-1\n", &[("2048K\n", "0\n"), ("307200K\n", "0-1\n")]).unwrap();
        assert_eq!([2, 20].map(|ranks| guest.share(ranks) >> 20), [32, 15]);
    }

    #[test]
    fn a_machine_that_does_not_describe_its_caches_has_no_share() {
        assert_eq!(machine("0-1\n", &[]), None);
        assert_eq!(machine("0-1\n", &[("", "0\n"), ("1024K\n", "\n")]), None);
        assert_eq!(machine("1-0\n", &[("1024K\n", "0\n")]), None);
    }
}
