//! Copies to and from memory that a peer, or the program itself, may be changing.
//!
//! Rust's atomics cannot do this. Two copies with different bounds would race with bytes against
//! words, and the owner of a shared region writes it through a plain slice; both are undefined. So
//! the accesses are made in assembly, where they are as foreign to the compiler as a device's. A
//! race then gives a mix of old and new bytes, in which an aligned 8-byte word is never torn.
//!
//! Processors other than x86-64 and AArch64 use volatile accesses, as drivers do for such memory.

const WORD: usize = size_of::<u64>();

/// Copies from memory whose aligned words must be loaded whole.
///
/// # Safety
/// `length` bytes must be readable at `source`, and as many others writable at `target`. No
/// reference may rely on the latter staying as they are.
#[inline]
pub unsafe fn load_shared(source: *const u8, target: *mut u8, length: usize) {
    // SAFETY: the caller's promise.
    unsafe { copy::<false>(source, target, length, source.addr()) }
}

/// Copies to memory whose aligned words must be stored whole.
///
/// # Safety
/// As for [`load_shared`].
#[inline]
pub unsafe fn store_shared(source: *const u8, target: *mut u8, length: usize) {
    // SAFETY: the caller's promise.
    unsafe { copy::<false>(source, target, length, target.addr()) }
}

/// Like [`store_shared`], with stores that bypass the cache if the processor has them.
///
/// # Safety
/// As for [`load_shared`].
pub(crate) unsafe fn stream_shared(source: *const u8, target: *mut u8, length: usize) {
    // SAFETY: the caller's promise.
    unsafe { copy::<true>(source, target, length, target.addr()) }
}

/// Keeps whole the words of the side that starts at `aligned`.
#[inline]
unsafe fn copy<const STREAM: bool>(
    source: *const u8,
    target: *mut u8,
    length: usize,
    aligned: usize,
) {
    let mut done = 0;
    // Copies as many units as fit in `most` bytes and in what is left.
    let mut run = |unit: usize, most: usize, copy: unsafe fn(*const u8, *mut u8, usize)| {
        let bytes = most.min(length - done) / unit * unit;
        if bytes > 0 {
            // SAFETY: these are whole units of the caller's ranges. Blocks come after the words
            // that align the target, which always succeeds when that side is the aligned one.
            unsafe { copy(source.add(done), target.add(done), bytes) };
            done += bytes;
        }
    };
    let ragged = aligned.wrapping_neg() % WORD;
    run(1, ragged, arch::bytes);
    run(
        WORD,
        (target.addr() + ragged).wrapping_neg() % 64,
        arch::words,
    );
    run(arch::BLOCK, length, arch::blocks::<STREAM>);
    run(WORD, length, arch::words);
    run(1, length, arch::bytes);
}

/// Each function copies a positive number of bytes, which is a multiple of its unit.
#[cfg(all(target_arch = "x86_64", not(miri)))]
mod arch {
    pub const BLOCK: usize = 64;

    macro_rules! copy_loop {
        ($source:ident, $target:ident, $length:ident, $unit:literal, [$($step:literal),+], $end:literal) => {
            std::arch::asm!(
                "2:",
                $($step,)+
                concat!("add rsi, ", $unit),
                concat!("add rdi, ", $unit),
                concat!("sub rdx, ", $unit),
                "jnz 2b",
                $end,
                inout("rsi") $source => _,
                inout("rdi") $target => _,
                inout("rdx") $length => _,
                clobber_abi("sysv64"),
                options(nostack),
            )
        };
    }

    pub unsafe fn bytes(source: *const u8, target: *mut u8, length: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            copy_loop!(
                source,
                target,
                length,
                1,
                ["mov al, [rsi]", "mov [rdi], al"],
                ""
            )
        }
    }

    pub unsafe fn words(source: *const u8, target: *mut u8, length: usize) {
        // SAFETY: the caller's promise.
        unsafe {
            copy_loop!(
                source,
                target,
                length,
                8,
                ["mov rax, [rsi]", "mov [rdi], rax"],
                ""
            )
        }
    }

    /// With `STREAM`, the target must be aligned to a block.
    #[rustfmt::skip]
    pub unsafe fn blocks<const STREAM: bool>(source: *const u8, target: *mut u8, length: usize) {
        // SAFETY: the caller's promise, and the processor has the instructions. Streaming stores
        // are fenced before any other code runs.
        unsafe {
            match is_x86_feature_detected!("avx") {
                false => words(source, target, length),
                true if STREAM => copy_loop!(source, target, length, 64, [
                    "vmovdqu ymm0, [rsi]", "vmovdqu ymm1, [rsi + 32]",
                    "vmovntdq [rdi], ymm0", "vmovntdq [rdi + 32], ymm1"
                ], "vzeroupper\nsfence"),
                // The processor's own copy need not read the lines that it overwrites. On AMD Zen 3
                // it is several times slower than a loop when the two sides are out of step.
                true if length >= 2048 && source.addr() % 32 == target.addr() % 32 => std::arch::asm!(
                    "rep movsq",
                    inout("rsi") source => _, inout("rdi") target => _, inout("rcx") length / 8 => _,
                    options(nostack, preserves_flags),
                ),
                true => copy_loop!(source, target, length, 64, [
                    "vmovdqu ymm0, [rsi]", "vmovdqu ymm1, [rsi + 32]",
                    "vmovdqu [rdi], ymm0", "vmovdqu [rdi + 32], ymm1"
                ], "vzeroupper"),
            }
        }
    }
}

#[cfg(all(target_arch = "aarch64", not(miri)))]
mod arch {
    pub const BLOCK: usize = 32;

    macro_rules! copy_loop {
        ($name:ident $(<$flag:ident>)?, $load:literal, $store:literal, $unit:literal) => {
            pub unsafe fn $name$(<const $flag: bool>)?(source: *const u8, target: *mut u8, length: usize) {
                // SAFETY: the caller's promise.
                unsafe {
                    std::arch::asm!(
                        "2:",
                        concat!($load, ", [x0], #", $unit),
                        concat!($store, ", [x1], #", $unit),
                        concat!("subs x2, x2, #", $unit),
                        "b.ne 2b",
                        inout("x0") source => _,
                        inout("x1") target => _,
                        inout("x2") length => _,
                        clobber_abi("C"),
                        options(nostack),
                    )
                }
            }
        };
    }

    copy_loop!(bytes, "ldrb w3", "strb w3", 1);
    copy_loop!(words, "ldr x3", "str x3", 8);
    copy_loop!(blocks<STREAM>, "ldp q0, q1", "stp q0, q1", 32);
}

#[cfg(any(miri, not(any(target_arch = "x86_64", target_arch = "aarch64"))))]
mod arch {
    pub const BLOCK: usize = 8;

    pub unsafe fn bytes(source: *const u8, target: *mut u8, length: usize) {
        for at in 0..length {
            // SAFETY: the caller's promise.
            unsafe {
                target
                    .add(at)
                    .write_volatile(source.add(at).read_volatile())
            };
        }
    }

    pub unsafe fn words(source: *const u8, target: *mut u8, length: usize) {
        for at in (0..length).step_by(8) {
            // SAFETY: the caller's promise, and a word is accessed as one only where it is aligned.
            unsafe {
                let (source, target) = (source.add(at).cast::<u64>(), target.add(at).cast::<u64>());
                let word = match source.is_aligned() {
                    true => source.read_volatile(),
                    false => u64::from_ne_bytes(source.cast::<[u8; 8]>().read_volatile()),
                };
                match target.is_aligned() {
                    true => target.write_volatile(word),
                    false => target.cast::<[u8; 8]>().write_volatile(word.to_ne_bytes()),
                }
            }
        }
    }

    pub unsafe fn blocks<const STREAM: bool>(source: *const u8, target: *mut u8, length: usize) {
        // SAFETY: the caller's promise.
        unsafe { words(source, target, length) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn exactly_the_range_is_copied_at_any_alignment() {
        let source: Vec<u8> = (1..=255).collect();
        for copy in [load_shared, store_shared, stream_shared] {
            for (from, to) in (0..9).flat_map(|from| (0..65).map(move |to| (from, to))) {
                for length in [0, 1, 7, 8, 9, 63, 64, 65, 127, 128, 240] {
                    let (mut target, mut expected) = ([0; 400], [0; 400]);
                    expected[to..][..length].copy_from_slice(&source[from..][..length]);
                    // SAFETY: both have `length` bytes there.
                    unsafe { copy(source[from..].as_ptr(), target[to..].as_mut_ptr(), length) };
                    assert_eq!(target, expected);
                }
            }
        }
    }
}
