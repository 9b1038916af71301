//! Reads a fuzzer's input as decisions. Past its end every byte is 0.

use bytemuck::Pod;
use outrigger_core::call::{Call, Collective};
use outrigger_core::reduce::{DataType, ReduceOp};

pub struct Choices<'a>(std::slice::Iter<'a, u8>);

impl<'a> Choices<'a> {
    pub fn new(input: &'a [u8]) -> Self {
        Self(input.iter())
    }

    pub fn is_spent(&self) -> bool {
        self.0.len() == 0
    }

    pub fn byte(&mut self) -> u8 {
        self.0.next().copied().unwrap_or(0)
    }

    pub fn is_rare(&mut self) -> bool {
        self.byte() >= 0xe0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()]
    }

    pub fn pod<T: Pod>(&mut self) -> T {
        let mut value = T::zeroed();
        bytemuck::bytes_of_mut(&mut value).fill_with(|| self.byte());
        value
    }

    /// Most often small, and sometimes anything.
    pub fn number(&mut self) -> u64 {
        match self.byte() {
            small @ ..0x80 => (small % 4).into(),
            words @ ..0xc0 => u64::from(words % 64 + 1) * 8,
            ..0xe0 => self.pod::<u16>().into(),
            ..0xf0 => 1 << (self.byte() % 64),
            _ => self.pod(),
        }
    }

    pub fn call(&mut self) -> Call {
        let call = Call::new(self.pick(Collective::ALL), self.pick(DataType::ALL), self.number());
        call.with_op(self.pick(ReduceOp::ALL)).with_root(self.number() as u32)
    }

    /// A length for one of the buffers of `call`, most often one that could be right.
    pub fn length(&mut self, call: &Call, ranks: u32) -> u64 {
        match self.byte() % 3 {
            0 => call.bytes(),
            1 => call.bytes().saturating_mul(ranks.into()),
            _ => self.number(),
        }
    }
}
