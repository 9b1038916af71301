//! A `Server` inside this process, whose threads and allocations can be watched.

use std::fs;
use std::sync::atomic::Ordering::Relaxed;

use outrigger::{Blocks, Buffer, ReduceOp};
use outrigger_dpu_fw::{Options, Server};
use outrigger_fabric::settings::Settings;

use crate::heap::{ALLOCATIONS, WATCHED_THREADS};
use crate::support::*;

fn threads_named(prefix: &str) -> Vec<i32> {
    let tasks = fs::read_dir("/proc/self/task").unwrap().filter_map(|task| {
        let task = task.ok()?;
        let name = fs::read_to_string(task.path().join("comm")).ok()?;
        task.file_name().to_str()?.parse().ok().filter(|_| name.starts_with(prefix))
    });
    tasks.collect()
}

/// One test, since it finds the server's threads by their names.
#[test]
fn warm_workers_do_not_allocate_and_a_dropped_server_leaves_nothing() {
    let mut options = Options::new(([127, 0, 0, 1], 0).into());
    options.threads = 2;
    for variables in [MAPPED, UNMAPPED] {
        let server = Server::start(&options, Settings::default()).unwrap();
        eventually("the workers run", || threads_named("worker-").len() == 2);
        WATCHED_THREADS
            .iter()
            .zip(threads_named("worker-"))
            .for_each(|(it, id)| it.store(id, Relaxed));

        let (cold, job) = (ALLOCATIONS.load(Relaxed), join(&[server.address(); 3], variables));
        let pooled = each(&job, |_| Buffer::<f32>::zeroed(600_000).unwrap());
        let mut ranks = Vec::from_iter(job.iter().zip(pooled));
        let mut rounds = |count| {
            each(&mut ranks, |(world, pooled)| {
                let (mut private, blocks) = (vec![0u16; 90_000], Blocks::packed(&[5, 0, 9000]));
                for _ in 0..count {
                    world.allreduce(&mut [1i64], ReduceOp::Sum).unwrap();
                    world.allreduce(&mut private, ReduceOp::Max).unwrap();
                    world.allreduce(&mut *pooled, ReduceOp::Sum).unwrap();
                    world.alltoall(&mut *pooled).unwrap();
                    world.allgatherv(&mut private, &blocks).unwrap();
                }
            });
            ALLOCATIONS.load(Relaxed)
        };
        let warm = rounds(3);
        assert!(warm > cold, "the workers' allocations are not being counted");
        assert_eq!(rounds(5) - warm, 0);

        options.port = server.address().port();
        drop(server);
        eventually("its threads have gone", || {
            threads_named("worker-").is_empty() && threads_named("session").is_empty()
        });
        eventually("its hosts leave it", || job.iter().all(|it| it.stats().to_dpu.is_empty()));
        sum_all(&job, 1000);
    }
}
