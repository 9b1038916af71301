//! Times what every frame costs: writing its header, and reading and checking it.

use std::hint::black_box;

use criterion::Criterion;
use outrigger_core::call::{Call, Collective};
use outrigger_core::reduce::DataType;
use outrigger_core::wire::{Fingerprint, FrameKind, Header, Le32, Le64};

fn encode(call: &Call, sequence: u32) -> [u8; size_of::<Header>()] {
    bytemuck::cast(Header {
        kind: FrameKind::Data as u8,
        sequence: Le32::new(sequence),
        fingerprint: Fingerprint::of(call),
        value: Le64::new(call.bytes()),
        ..Header::default()
    })
}

fn main() {
    let call = Call::new(Collective::Allreduce, DataType::F32, 1024);
    let bytes = encode(&call, 7);
    let receive = || bytemuck::pod_read_unaligned::<Header>(black_box(&bytes));
    let ours = Fingerprint::of(&call);

    let mut criterion = Criterion::default().configure_from_args();
    criterion
        .bench_function("header/encode", |bencher| {
            bencher.iter(|| encode(black_box(&call), black_box(7)));
        })
        .bench_function("header/compare", |bencher| {
            bencher.iter(|| receive().fingerprint == *black_box(&ours));
        })
        .bench_function("header/parse", |bencher| {
            bencher.iter(|| {
                let header = receive();
                (FrameKind::from_code(header.kind), header.fingerprint.parse())
            });
        })
        .final_summary();
}
