//! All that `outrigger-core` needs of a machine, a stack and a heap, and a way to show the outcome.

#![allow(unsafe_code)]

use core::alloc::{GlobalAlloc, Layout};
use core::arch::{asm, global_asm};
use core::cell::Cell;
use core::fmt::{self, Write};
use core::ptr;

/// The data register of the PL011 serial port.
const UART_DATA: usize = 0x0900_0000;
const PSCI_SYSTEM_OFF: u64 = 0x8400_0008;

global_asm!(
    ".section .text.start, \"ax\"",
    ".global _start",
    "_start:",
    // CPACR_EL1.FPEN: vector instructions trap until it is set.
    "mov x0, #(3 << 20)",
    "msr cpacr_el1, x0",
    "isb",
    "ldr x0, =stack_top",
    "mov sp, x0",
    "b {main}",
    main = sym crate::main,
);

// The linker script places these.
unsafe extern "C" {
    static heap_start: u8;
    static heap_end: u8;
}

/// A heap that never frees, which is enough for an engine that stops allocating once it is warm.
struct Heap {
    used_bytes: Cell<usize>,
}

// SAFETY: one core runs, with interrupts masked.
unsafe impl Sync for Heap {}

#[global_allocator]
static HEAP: Heap = Heap { used_bytes: Cell::new(0) };

// SAFETY: each block is aligned, lies inside the heap, and is handed out once.
unsafe impl GlobalAlloc for Heap {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let (start, end) = ((&raw const heap_start).addr(), (&raw const heap_end).addr());
        let block = (start + self.used_bytes.get()).next_multiple_of(layout.align());
        if block.saturating_add(layout.size()) > end {
            return ptr::null_mut();
        }
        self.used_bytes.set(block + layout.size() - start);
        ptr::with_exposed_provenance_mut(block)
    }

    unsafe fn dealloc(&self, _: *mut u8, _: Layout) {}
}

struct Uart;

impl Write for Uart {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        for byte in text.bytes() {
            // SAFETY: the board has the register at this address.
            unsafe { ptr::with_exposed_provenance_mut::<u8>(UART_DATA).write_volatile(byte) };
        }
        Ok(())
    }
}

/// Prints a line and turns the board off.
pub fn finish(line: fmt::Arguments<'_>) -> ! {
    let _ = writeln!(Uart, "{line}");
    // SAFETY: the firmware call does not return.
    unsafe { asm!("hvc #0", in("x0") PSCI_SYSTEM_OFF, options(noreturn)) }
}
