/* RAM starts at 1 GiB, where QEMU puts the device tree. Its ELF loader clears .bss. */
ENTRY(_start)

SECTIONS {
    . = 0x40200000;
    .text : { KEEP(*(.text.start)) *(.text .text.*) }
    .rodata : { *(.rodata .rodata.*) }
    .data : { *(.data .data.*) }
    .bss : { *(.bss .bss.*) }
    . = ALIGN(16) + 1M;
    stack_top = .;
    heap_start = .;
    heap_end = . + 32M;
}
