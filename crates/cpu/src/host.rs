//! Facts about the processor.

use std::num::NonZeroUsize;

/// Threads that share a core share its vector units, so a second one there gains nothing.
pub fn physical_cores() -> NonZeroUsize {
    let allowed = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
    NonZeroUsize::new(num_cpus::get_physical()).map_or(allowed, |cores| cores.min(allowed))
}

#[cfg(target_arch = "x86_64")]
pub fn processor_name() -> Option<String> {
    use std::arch::x86_64::__cpuid;
    const NAME_LEAVES: std::ops::RangeInclusive<u32> = 0x8000_0002..=0x8000_0004;
    if __cpuid(0x8000_0000).eax < *NAME_LEAVES.end() {
        return None;
    }
    let words = NAME_LEAVES.map(__cpuid).flat_map(|leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]);
    name_from(&words.flat_map(u32::to_le_bytes).collect::<Vec<u8>>())
}

#[cfg(all(not(target_arch = "x86_64"), target_vendor = "apple"))]
pub fn processor_name() -> Option<String> {
    let mut name = [0u8; 128];
    let mut len = name.len();
    let key = c"machdep.cpu.brand_string";
    // SAFETY: the key ends in a NUL, and the call writes at most `len` bytes to `name`.
    let status = unsafe {
        libc::sysctlbyname(key.as_ptr(), name.as_mut_ptr().cast(), &mut len, std::ptr::null_mut(), 0)
    };
    if status == 0 { name_from(&name) } else { None }
}

#[cfg(not(any(target_arch = "x86_64", target_vendor = "apple")))]
pub fn processor_name() -> Option<String> {
    let info = std::fs::read_to_string("/proc/cpuinfo").ok()?;
    let line = info.lines().find(|line| line.starts_with("model name"))?;
    name_from(line.split_once(':')?.1.as_bytes())
}

/// Text that is padded with spaces and may end in a NUL.
fn name_from(bytes: &[u8]) -> Option<String> {
    let text = String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next()?);
    Some(text.split_whitespace().collect::<Vec<_>>().join(" ")).filter(|name| !name.is_empty())
}
