//! Every instruction set that this CPU has against the oracle, and the oracle against known values.

#![allow(unsafe_code)]

mod averages;
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
mod modes;
mod oracle;

use std::io::Write;
use std::vec::Vec;
use std::{format, vec};

use half::{bf16, f16};

use super::{DataType, Element, Isa, Kernel, ReduceOp};

const GUARD_BYTES: usize = 64;
const GUARD: u8 = 0xa5;

fn available() -> impl Iterator<Item = Isa> {
    Isa::ALL.iter().copied().filter(|isa| isa.is_available())
}

fn pairs() -> impl Iterator<Item = (DataType, ReduceOp)> {
    let all =
        DataType::ALL.iter().flat_map(|&dtype| ReduceOp::ALL.iter().map(move |&op| (dtype, op)));
    all.filter(|&(dtype, op)| op.accepts(dtype))
}

/// Seeded values: a third are the type's edge cases, a third are near 1 and a third are any bits.
fn values(dtype: DataType, bytes: usize, seed: u64) -> Vec<u8> {
    let bits = 8 * dtype.size() as u32;
    let sign = 1u64 << (bits - 1);
    let fraction_bits = match dtype {
        DataType::F16 => 10,
        DataType::Bf16 => 7,
        DataType::F32 => 23,
        DataType::F64 => 52,
        _ => bits / 2,
    };
    let least_normal = 1 << fraction_bits;
    let infinity = sign - least_normal;
    let one = infinity >> 1 & infinity;
    let edges =
        [0, 0, 1, least_normal - 1, least_normal, infinity - 1, infinity, infinity + 1, sign - 1];

    let mut state = seed.wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut random = move || {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        state
    };
    let mut value = move || match random() % 3 {
        0 => edges[random() as usize % edges.len()] | random() & sign,
        1 => one ^ random() & (sign | (4 * least_normal - 1)),
        _ => random(),
    };
    (0..bytes / dtype.size())
        .flat_map(|_| value().to_le_bytes().into_iter().take(dtype.size()))
        .collect()
}

/// Bytes at a chosen distance from a cache line's boundary, with guard bytes around them.
struct Guarded {
    storage: Vec<u8>,
    start: usize,
    len: usize,
}

impl Guarded {
    fn new(contents: &[u8], misalignment: usize) -> Self {
        let mut storage = vec![GUARD; contents.len() + 3 * GUARD_BYTES];
        let start = GUARD_BYTES + misalignment.wrapping_sub(storage.as_ptr().addr()) % 64;
        storage[start..][..contents.len()].copy_from_slice(contents);
        Self { storage, start, len: contents.len() }
    }

    fn pointer(&mut self) -> *mut u8 {
        self.storage.as_mut_ptr().wrapping_add(self.start)
    }

    fn contents(&self) -> &[u8] {
        assert_eq!(self.storage[self.start - GUARD_BYTES..self.start], [GUARD; GUARD_BYTES]);
        assert_eq!(self.storage[self.start + self.len..][..GUARD_BYTES], [GUARD; GUARD_BYTES]);
        &self.storage[self.start..][..self.len]
    }
}

#[derive(Clone, Copy, Debug)]
enum Targets {
    Apart,
    /// One apart, which is stored past the cache.
    Streamed,
    LastSource,
    AllSources,
}

/// Inputs, and what the oracle makes of them.
struct Case {
    dtype: DataType,
    op: ReduceOp,
    divisor: u32,
    inputs: Vec<Vec<u8>>,
    expected: Vec<u8>,
}

impl Case {
    fn new(dtype: DataType, op: ReduceOp, divisor: u32, inputs: Vec<Vec<u8>>) -> Self {
        let size = dtype.size();
        let mut expected = vec![0; inputs[0].len()];
        for offset in (0..expected.len()).step_by(size) {
            let elements = inputs.iter().map(|input| {
                input[offset..][..size].iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte))
            });
            let result = oracle::reduce(dtype, op, elements, divisor).to_le_bytes();
            expected[offset..][..size].copy_from_slice(&result[..size]);
        }
        Self { dtype, op, divisor, inputs, expected }
    }

    fn random(dtype: DataType, op: ReduceOp, divisor: u32, sources: u64, bytes: usize) -> Self {
        Self::new(
            dtype,
            op,
            divisor,
            (1..=sources).map(|seed| values(dtype, bytes, seed)).collect(),
        )
    }

    /// Reduces the first `bytes` on every available set. Each operand has an alignment of its own.
    fn check(&self, bytes: usize, misalignment: usize, targets: Targets) {
        let Self { dtype, op, divisor, .. } = *self;
        let sources = self.inputs.len();
        let written = match targets {
            Targets::Apart | Targets::Streamed => sources..sources + 1,
            Targets::LastSource => sources - 1..sources,
            Targets::AllSources => 0..sources,
        };
        for isa in available() {
            let before = |index: usize| &self.inputs[index % sources][..bytes];
            let mut operands: Vec<_> = (0..written.end)
                .map(|index| Guarded::new(before(index), misalignment * (2 * index + 1)))
                .collect();
            let pointers: Vec<_> = operands.iter_mut().map(Guarded::pointer).collect();
            let read: Vec<_> =
                pointers[..sources].iter().map(|source| source.cast_const()).collect();
            let kernel = Kernel::with_isa(isa, dtype, op).unwrap();
            let kernel =
                if matches!(targets, Targets::Streamed) { kernel.streaming() } else { kernel };
            // SAFETY: each operand is an allocation of its own that holds `bytes`.
            unsafe {
                kernel.reduce(&read, &pointers[written.clone()], bytes / dtype.size(), divisor)
            };

            for (index, operand) in operands.iter().enumerate() {
                let wanted =
                    if written.contains(&index) { &self.expected[..bytes] } else { before(index) };
                let found = operand.contents();
                assert!(
                    found == wanted,
                    "{isa} {op} of {sources} x {bytes} bytes of {dtype}, divisor {divisor}, \
                     {targets:?}, misaligned by {misalignment}: operand {index} differs at byte {:?}",
                    found.iter().zip(wanted).position(|(a, b)| a != b),
                );
            }
        }
    }
}

/// No test bears the name of one set, so none can pass without having run.
#[test]
fn detection_agrees_with_std_and_names_the_sets_that_cannot_run() {
    #[cfg(target_arch = "x86_64")]
    {
        use std::is_x86_feature_detected as has;
        let avx2 = has!("avx2") && has!("f16c") && has!("fma");
        assert_eq!(Isa::Avx2.is_available(), avx2);
        let avx512 = has!("avx512f") && has!("avx512bw") && has!("avx512dq");
        assert_eq!(Isa::Avx512.is_available(), avx2 && avx512);
    }
    assert_eq!(Isa::Neon.is_available(), cfg!(target_arch = "aarch64"));

    let names = |is_available| {
        let sets = Isa::ALL.iter().filter(|isa| isa.is_available() == is_available);
        sets.map(|isa| isa.name()).collect::<Vec<_>>().join(", ")
    };
    let line =
        format!("kernels tested: {}; NOT tested on this CPU: {}\n", names(true), names(false));
    // `eprintln` would be captured.
    std::io::stderr().write_all(line.as_bytes()).unwrap();
}

#[test]
fn a_kernel_exists_for_each_sensible_pair_on_each_available_set() {
    for &dtype in DataType::ALL {
        for &op in ReduceOp::ALL {
            assert_eq!(Kernel::new(dtype, op).is_some(), op.accepts(dtype));
            for &isa in Isa::ALL {
                let exists = op.accepts(dtype) && isa.is_available();
                assert_eq!(Kernel::with_isa(isa, dtype, op).is_some(), exists);
            }
        }
    }
}

#[test]
fn available_sets_equal_the_oracle_at_every_length() {
    for (dtype, op) in pairs() {
        let case = Case::random(dtype, op, 1, 2, 584);
        for (count, bytes) in (0..=584).step_by(dtype.size()).enumerate() {
            case.check(bytes, 0, Targets::AllSources);
            case.check(bytes, count, Targets::Apart);
        }
    }
}

#[test]
fn available_sets_equal_the_oracle_on_single_values() {
    for (dtype, op) in pairs() {
        for seed in 0..64 {
            let inputs = [2 * seed, 2 * seed + 1].map(|seed| values(dtype, 8, seed));
            let case = Case::new(dtype, op, 1, inputs.into());
            case.check(dtype.size(), seed as usize, Targets::LastSource);
            case.check(8, seed as usize, Targets::AllSources);
        }
    }
}

#[test]
fn available_sets_equal_the_oracle_at_every_alignment() {
    for (dtype, op) in pairs() {
        let case = Case::random(dtype, op, 2, 2, 2104);
        for misalignment in 0..64 {
            case.check(72 - dtype.size(), misalignment, Targets::LastSource);
            case.check(2104, misalignment, Targets::AllSources);
        }
    }
}

#[test]
fn available_sets_equal_the_oracle_for_any_number_of_sources() {
    for (dtype, op) in pairs() {
        for (sources, divisor) in
            [(1, 1), (1, 7), (3, 1), (3, 3), (5, 300), (33, 33), (2, u32::MAX), (2, 0)]
        {
            let case = Case::random(dtype, op, divisor, sources, 568);
            for targets in [Targets::Apart, Targets::LastSource, Targets::AllSources] {
                case.check(8, 0, targets);
                case.check(568 - dtype.size(), 3, targets);
            }
        }
    }
    let most = crate::MAX_RANKS;
    Case::random(DataType::I32, ReduceOp::Avg, most, most.into(), 264).check(
        264,
        0,
        Targets::AllSources,
    );
}

#[test]
fn available_sets_equal_the_oracle_on_every_half_value() {
    let all = |change: fn(u16) -> u16| {
        (0..=u16::MAX).flat_map(|bits| change(bits).to_le_bytes()).collect::<Vec<_>>()
    };
    let every = all(|bits| bits);
    // A neighbour makes ties, the negation makes zeros, and the shuffle mixes magnitudes.
    let partners =
        [all(|bits| bits ^ 1), all(|bits| bits ^ 0x8000), all(|bits| bits.wrapping_mul(40_503))];
    for (dtype, op) in pairs().filter(|(dtype, _)| matches!(dtype, DataType::F16 | DataType::Bf16))
    {
        let with_partner = partners.iter().map(|partner| vec![every.clone(), partner.clone()]);
        for inputs in with_partner.chain([vec![every.clone()]]) {
            Case::new(dtype, op, 3, inputs).check(every.len(), 0, Targets::Apart);
        }
    }
}

/// Checks the oracle and every available set against a result that is known without them.
#[track_caller]
fn assert_reduces<T: Element>(op: ReduceOp, inputs: &[T], divisor: u32, result: T) {
    let inputs = inputs.iter().map(|input| bytemuck::bytes_of(input).to_vec()).collect();
    let case = Case::new(T::TYPE, op, divisor, inputs);
    assert_eq!(case.expected, bytemuck::bytes_of(&result));
    case.check(size_of::<T>(), 0, Targets::Apart);
}

#[test]
fn integer_sums_wrap_and_averages_truncate() {
    assert_reduces(ReduceOp::Sum, &[127i8, 1], 1, -128);
    assert_reduces(ReduceOp::Prod, &[u64::MAX, u64::MAX], 1, 1);
    assert_reduces(ReduceOp::Avg, &[-3i32, -4], 2, -3);
    assert_reduces(ReduceOp::Avg, &[200u8, 100], 2, 150);
    assert_reduces(ReduceOp::Avg, &[i64::MIN, i64::MIN + 1], 2, i64::MIN + 1);
    assert_reduces(ReduceOp::Avg, &[u64::MAX, u64::MAX - 1], 2, u64::MAX - 1);
    assert_reduces(ReduceOp::Avg, &[-128i8], 256, 0);
    assert_reduces(ReduceOp::Avg, &[u32::MAX - 1], u32::MAX, 0);
    assert_reduces(ReduceOp::Avg, &[u64::MAX], 2, u64::MAX / 2);
    assert_reduces(ReduceOp::Max, &[1u64 << 63, 1], 1, 1 << 63);
}

#[test]
fn logical_operators_give_zero_or_one() {
    assert_reduces(ReduceOp::Land, &[2u16, 0x100], 1, 1);
    assert_reduces(ReduceOp::Lxor, &[2i64, 4, -1], 1, 1);
    assert_reduces(ReduceOp::Lor, &[-7i32], 1, 1);
}

#[test]
fn halves_are_rounded_once_to_nearest_even() {
    let [big, one, above] = [256.0, 1.0, 258.0].map(bf16::from_f32);
    assert_reduces(ReduceOp::Sum, &[big, one], 1, big);
    assert_reduces(ReduceOp::Sum, &[above, one], 1, bf16::from_f32(260.0));
    assert_reduces(ReduceOp::Sum, &[big, one, one], 1, above);
    assert_reduces(ReduceOp::Sum, &[bf16::from_bits(1); 2], 1, bf16::from_bits(2));
    assert_reduces(ReduceOp::Avg, &[f16::MAX; 2], 2, f16::MAX);
    assert_reduces(ReduceOp::Sum, &[f16::MAX; 2], 1, f16::INFINITY);
}

#[test]
fn floats_combine_from_the_left_order_their_zeros_and_have_one_nan() {
    assert_reduces(ReduceOp::Sum, &[1e30f32, -1e30, 1.0], 1, 1.0);
    let nan = f32::from_bits(0x7fc0_0000);
    assert_reduces(ReduceOp::Sum, &[f32::INFINITY, f32::NEG_INFINITY], 1, nan);
    for zeros in [[0.0f64, -0.0], [-0.0, 0.0]] {
        assert_reduces(ReduceOp::Min, &zeros, 1, -0.0);
        assert_reduces(ReduceOp::Max, &zeros, 1, 0.0);
    }
    let odd_nan = f32::from_bits(0xff80_0001);
    for inputs in [[odd_nan, 1.0], [1.0, odd_nan]] {
        assert_reduces(ReduceOp::Min, &inputs, 1, nan);
        assert_reduces(ReduceOp::Max, &inputs, 1, nan);
    }
    assert_reduces(ReduceOp::Sum, &[odd_nan], 1, odd_nan);
}

#[test]
fn a_streamed_result_is_exact_at_any_alignment() {
    for (dtype, op) in pairs() {
        for sources in [2, 3] {
            let case = Case::random(dtype, op, 3, sources, 2600);
            for (bytes, misalignment) in [(256, 0), (600, 8), (2600, 0), (2600, 1), (2600, 8)] {
                case.check(bytes, misalignment, Targets::Streamed);
            }
        }
    }
}
