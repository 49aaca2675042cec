// x86-64 stand-ins for the shim's functions. The build defines SHIM as the library's path, and
// appends a FORWARD line for each function in it.

    .section .note.GNU-stack, "", @progbits

    .section .rodata.dstop_shim, "a"
    .globl dstop_shim_start, dstop_shim_end
    .hidden dstop_shim_start, dstop_shim_end
dstop_shim_start:
    .incbin SHIM
dstop_shim_end:

// Defines a function that jumps through a slot, which holds first_call until it is bound.
.macro FORWARD name
    .section .text.\name, "ax"
    .globl \name
    .hidden \name
    .type \name, @function
\name:
    leaq .Lslot_\name(%rip), %r11
    jmp *(%r11)
    .section .data.\name, "aw"
    .balign 8
.Lslot_\name:
    .quad first_call
    .asciz "\name"
.endm

// Binds the slot in %r11 and jumps to its target, with the argument registers unchanged.
    .text
first_call:
    .irp register, rdi, rsi, rdx, rcx, r8, r9, rax
    pushq %\register
    .endr
    subq $128, %rsp
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    movups %xmm\n, 16 * \n(%rsp)
    .endr
    movq %r11, %rdi
    call dstop_bind
    movq %rax, %r11
    .irp n, 0, 1, 2, 3, 4, 5, 6, 7
    movups 16 * \n(%rsp), %xmm\n
    .endr
    addq $128, %rsp
    .irp register, rax, r9, r8, rcx, rdx, rsi, rdi
    popq %\register
    .endr
    jmp *%r11
