//! Buffers of any element type, from the pool or the heap, behind one interface of bytes.

use std::mem;
use std::ops::DerefMut;

use outrigger::{
    Buffer, Communicator, Data, DataType, Element, Error, ErrorKind, Operation, Owned, Result,
    bf16, f16,
};

use super::arguments::Memory;

/// A call with its input and output.
pub trait Buffers {
    fn input(&mut self) -> &mut [u8];

    /// The input, if the call is in place.
    fn output(&mut self) -> &mut [u8];

    /// Says what kind of memory they are.
    fn memory(&self) -> &str;

    fn run(&mut self, world: &Communicator) -> Result<()>;

    /// Starts the call, does something else, and then waits for it.
    fn run_during(&mut self, world: &Communicator, meanwhile: &mut dyn FnMut()) -> Result<()>;
}

pub enum Work {
    InPlace(Operation),
    Apart(Operation),
    Exchange { send: Operation, receive: Operation },
}

/// Zeroed buffers, with these counts in the input and the output.
pub fn allocate(
    dtype: DataType,
    memory: Memory,
    work: Work,
    counts: [usize; 2],
) -> Result<Box<dyn Buffers>> {
    let allocate = match dtype {
        DataType::I8 => allocate_as::<i8>,
        DataType::I16 => allocate_as::<i16>,
        DataType::I32 => allocate_as::<i32>,
        DataType::I64 => allocate_as::<i64>,
        DataType::U8 => allocate_as::<u8>,
        DataType::U16 => allocate_as::<u16>,
        DataType::U32 => allocate_as::<u32>,
        DataType::U64 => allocate_as::<u64>,
        DataType::F16 => allocate_as::<f16>,
        DataType::Bf16 => allocate_as::<bf16>,
        DataType::F32 => allocate_as::<f32>,
        DataType::F64 => allocate_as::<f64>,
        _ => return Err(Error::new(ErrorKind::InvalidArgument, format!("cannot time {dtype}"))),
    };
    allocate(memory, work, counts)
}

fn allocate_as<T: Element + Unpin>(
    memory: Memory,
    work: Work,
    counts: [usize; 2],
) -> Result<Box<dyn Buffers>> {
    Ok(match memory {
        Memory::Pool => Box::new(Pair::new(work, counts, Buffer::<T>::zeroed, |buffer| {
            let pinned = if buffer.is_pinned() { "pinned" } else { "not pinned" };
            Some(format!("{}, {pinned}", buffer.pages()?))
        })?),
        Memory::Private => Box::new(Pair::new(work, counts, zeroed_vec::<T>, |elements| {
            (!elements.is_empty()).then(|| "private, not pinned".into())
        })?),
    })
}

fn zeroed_vec<T: Element>(len: usize) -> Result<Vec<T>> {
    let mut elements = Vec::new();
    let too_many =
        |_| Error::new(ErrorKind::System, format_args!("cannot allocate {len} elements"));
    elements.try_reserve_exact(len).map_err(too_many)?;
    elements.resize(len, T::zeroed());
    Ok(elements)
}

struct Pair<A> {
    work: Work,
    input: A,
    output: A,
    zeroed: fn(usize) -> Result<A>,
    memory: String,
}

impl<A> Pair<A> {
    fn new(
        work: Work,
        counts: [usize; 2],
        zeroed: fn(usize) -> Result<A>,
        describe: fn(&A) -> Option<String>,
    ) -> Result<Self> {
        let input = zeroed(counts[0])?;
        let output = zeroed(if matches!(work, Work::InPlace(_)) { 0 } else { counts[1] })?;
        let memory = describe(&input).or(describe(&output)).unwrap_or("none".into());
        Ok(Self { work, input, output, zeroed, memory })
    }
}

impl<T: Element, A: Data + Owned + DerefMut<Target = [T]>> Buffers for Pair<A>
where
    (A, A): Owned,
{
    fn input(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.input)
    }

    fn output(&mut self) -> &mut [u8] {
        let is_in_place = matches!(self.work, Work::InPlace(_));
        bytemuck::cast_slice_mut(if is_in_place { &mut self.input } else { &mut self.output })
    }

    fn memory(&self) -> &str {
        &self.memory
    }

    fn run(&mut self, world: &Communicator) -> Result<()> {
        match &self.work {
            Work::InPlace(operation) => world.run(operation, &mut self.input),
            Work::Apart(operation) => world.run(operation, (&self.input, &mut self.output)),
            Work::Exchange { .. } => self.run_during(world, &mut || ()),
        }
    }

    fn run_during(&mut self, world: &Communicator, meanwhile: &mut dyn FnMut()) -> Result<()> {
        let input = mem::replace(&mut self.input, (self.zeroed)(0)?);
        let output = mem::replace(&mut self.output, (self.zeroed)(0)?);
        (self.input, self.output) = match &self.work {
            Work::InPlace(operation) => {
                let request = world.start(operation, input);
                meanwhile();
                (request.wait()?, output)
            }
            Work::Apart(operation) => {
                let request = world.start(operation, (input, output));
                meanwhile();
                request.wait()?
            }
            Work::Exchange { send, receive } => {
                let (receiving, sending) = (world.start(receive, output), world.start(send, input));
                meanwhile();
                (sending.wait()?, receiving.wait()?)
            }
        };
        Ok(())
    }
}
