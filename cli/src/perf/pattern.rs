//! Inputs and the results that they must give, worked out without the library's kernels.
//!
//! A buffer is a short pattern repeated, so it is written and checked at the speed of `memcpy`. The
//! period is prime, so data that lands a power of two away from its place does not match.

use outrigger::{DataType, ReduceOp, bf16, f16};

/// Elements before a pattern repeats.
const PERIOD: usize = 1021;

pub struct Pattern {
    /// Two periods, so that a whole one starts at every phase.
    bytes: Vec<u8>,
    width: usize,
}

impl Pattern {
    fn new(dtype: DataType, value_at: impl Fn(usize) -> f64) -> Self {
        let period = Vec::from_iter((0..PERIOD).flat_map(|at| encode(value_at(at), dtype)));
        Self { bytes: period.repeat(2), width: dtype.size() }
    }

    /// Data for a collective that only moves it. No byte is the same in every element.
    pub fn noise(dtype: DataType) -> Self {
        let period = Vec::from_iter((0..PERIOD * dtype.size()).map(|at| mix(at, 0) as u8));
        Self { bytes: period.repeat(2), width: dtype.size() }
    }

    /// Fills `buffer`, starting from the element at `phase`.
    pub fn write(&self, phase: usize, buffer: &mut [u8]) {
        let period = self.period(phase);
        for part in buffer.chunks_mut(period.len()) {
            part.copy_from_slice(&period[..part.len()]);
        }
    }

    /// Counts the elements that are not what [`Pattern::write`] would leave.
    pub fn count_wrong(&self, phase: usize, buffer: &[u8]) -> usize {
        let period = self.period(phase);
        let spoiled = buffer.chunks(period.len()).filter(|part| !period.starts_with(part));
        let pairs = spoiled.flat_map(|part| part.chunks(self.width).zip(period.chunks(self.width)));
        pairs.filter(|(found, expected)| found != expected).count()
    }

    fn period(&self, phase: usize) -> &[u8] {
        &self.bytes[phase % PERIOD * self.width..][..PERIOD * self.width]
    }
}

/// A reduction whose every partial result is exact, so that the order of the ranks cannot matter.
///
/// At each position as many ranks as the type has room for give a small number. The others give the
/// operator's identity, and the ranks take turns.
#[derive(Clone, Copy)]
pub struct Reduction {
    pub dtype: DataType,
    pub op: ReduceOp,
    pub ranks: usize,
}

impl Reduction {
    pub fn input(self, rank: usize) -> Pattern {
        Pattern::new(self.dtype, |at| self.operand(rank, at) as f64)
    }

    pub fn result(self) -> Pattern {
        Pattern::new(self.dtype, |at| {
            let operands = (0..self.ranks).map(|rank| self.operand(rank, at));
            let truths = || operands.clone().filter(|&operand| operand != 0).count();
            let result = match self.op {
                ReduceOp::Avg => return operands.sum::<i64>() as f64 / self.ranks as f64,
                ReduceOp::Prod => operands.product(),
                ReduceOp::Min => operands.fold(i64::MAX, i64::min),
                ReduceOp::Max => operands.fold(i64::MIN, i64::max),
                ReduceOp::Band => operands.fold(!0, |a, b| a & b),
                ReduceOp::Bor => operands.fold(0, |a, b| a | b),
                ReduceOp::Bxor => operands.fold(0, |a, b| a ^ b),
                ReduceOp::Land => i64::from(truths() == self.ranks),
                ReduceOp::Lor => i64::from(truths() > 0),
                ReduceOp::Lxor => truths() as i64 % 2,
                _ => operands.sum(),
            };
            result as f64
        })
    }

    fn operand(self, rank: usize, at: usize) -> i64 {
        // How many ranks give a number, from which range, and what the others give.
        let (givers, numbers, identity) = match self.op {
            ReduceOp::Prod => (3, 1..6, 1),
            ReduceOp::Min | ReduceOp::Band => (3, 0..128, 127),
            ReduceOp::Max | ReduceOp::Bor => (3, 0..128, 0),
            ReduceOp::Bxor => (self.ranks, 0..128, 0),
            ReduceOp::Land => (2, 0..3, 5),
            ReduceOp::Lor | ReduceOp::Lxor => (2, 0..2, 0),
            _ => (exact_limit(self.dtype) / 16, 1..17, 0),
        };
        if (rank + at) % self.ranks >= givers {
            return identity;
        }
        numbers.start + i64::from(mix(at, rank)) % (numbers.end - numbers.start)
    }
}

/// A number up to which `dtype` holds every whole number.
fn exact_limit(dtype: DataType) -> usize {
    match dtype {
        DataType::I8 | DataType::U8 => 127,
        DataType::Bf16 => 256,
        DataType::F16 | DataType::I16 | DataType::U16 => 2048,
        _ => 1 << 24,
    }
}

fn encode(value: f64, dtype: DataType) -> Vec<u8> {
    match dtype {
        DataType::F16 => f16::from_f32(value as f32).to_le_bytes().into(),
        DataType::Bf16 => bf16::from_f32(value as f32).to_le_bytes().into(),
        DataType::F32 => (value as f32).to_le_bytes().into(),
        DataType::F64 => value.to_le_bytes().into(),
        _ => (value as u64).to_le_bytes()[..dtype.size()].into(),
    }
}

fn mix(at: usize, rank: usize) -> u32 {
    const GOLDEN: u64 = 0x9e37_79b9_7f4a_7c15;
    let product = ((rank as u64) << 32 | (at as u64 + 1)).wrapping_mul(GOLDEN);
    ((product ^ product >> 32).wrapping_mul(GOLDEN) >> 32) as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spoiled_element_is_counted_once() {
        let pattern = Pattern::noise(DataType::F32);
        let mut buffer = vec![0; 4 * (2 * PERIOD + 5)];
        pattern.write(7, &mut buffer);
        assert_eq!(pattern.count_wrong(7, &buffer), 0);
        for at in [0, 1, 4 * PERIOD, buffer.len() - 1] {
            buffer[at] ^= 1;
        }
        assert_eq!(pattern.count_wrong(7, &buffer), 3);
    }

    #[test]
    fn no_operator_has_a_result_that_a_stale_buffer_or_one_input_would_match() {
        for (&op, ranks) in ReduceOp::ALL.iter().flat_map(|op| [(op, 2), (op, 32)]) {
            let reduction = Reduction { dtype: DataType::I32, op, ranks };
            let result = reduction.result();
            for impostor in [result.period(1), reduction.input(0).period(0), &[0; 4 * PERIOD]] {
                assert!(result.count_wrong(0, impostor) > PERIOD / 8, "{op} of {ranks}");
            }
        }
    }

    #[test]
    fn sums_stay_exact_with_many_ranks() {
        for (dtype, limit) in [(DataType::I8, 127), (DataType::Bf16, 256), (DataType::F16, 2048)] {
            let reduction = Reduction { dtype, op: ReduceOp::Sum, ranks: 300 };
            for at in 0..PERIOD {
                let sum: i64 = (0..300).map(|rank| reduction.operand(rank, at)).sum();
                assert!((1..=limit).contains(&sum), "{dtype}: {sum}");
            }
        }
    }
}
