//! Facts about the processor and the host's memory.

use std::num::NonZeroUsize;
use std::path::Path;
use std::sync::LazyLock;

/// The most memory that models may take, unless the user says how much.
pub fn default_memory() -> u64 {
    static BYTES: LazyLock<u64> = LazyLock::new(|| {
        let cgroup = cgroup_limit(|path| std::fs::read_to_string(path).ok());
        installed_memory().into_iter().chain(cgroup).min().map_or(u64::MAX, usable_part)
    });
    *BYTES
}

/// The rest is for the system, and for what no ledger counts: code, tokenizers, requests and staging buffers.
fn usable_part(bytes: u64) -> u64 {
    bytes - (bytes / 8).clamp(256 << 20, 4 << 30).min(bytes / 2)
}

/// The lowest limit of the process's cgroup and of those above it, in either version. A container may list a path of
/// its host's while its own cgroup is mounted as the root, which is then the only one of them that exists.
fn cgroup_limit(read: impl Fn(&Path) -> Option<String>) -> Option<u64> {
    let limit = |line: &str| {
        let (controllers, cgroup) = line.split_once(':')?.1.split_once(":/")?;
        let (root, names): (_, &[_]) = match controllers {
            "" => ("/sys/fs/cgroup", &["memory.max", "memory.high"]),
            _ if controllers.split(',').any(|name| name == "memory") => {
                ("/sys/fs/cgroup/memory", &["memory.limit_in_bytes"])
            }
            _ => return None,
        };
        let folders = Path::new(cgroup).ancestors().map(|cgroup| Path::new(root).join(cgroup));
        let files = folders.flat_map(|folder| names.iter().map(move |name| folder.join(name)));
        files.filter_map(|file| read(&file)?.trim().parse().ok()).min()
    };
    read(Path::new("/proc/self/cgroup"))?.lines().filter_map(limit).min()
}

#[cfg(unix)]
fn installed_memory() -> Option<u64> {
    // SAFETY: the call only reads a setting.
    let setting = |name| u64::try_from(unsafe { libc::sysconf(name) }).ok();
    Some(setting(libc::_SC_PHYS_PAGES)? * setting(libc::_SC_PAGESIZE)?)
}

#[cfg(windows)]
fn installed_memory() -> Option<u64> {
    use windows_sys::Win32::System::SystemInformation::{GlobalMemoryStatusEx, MEMORYSTATUSEX};
    let mut status = MEMORYSTATUSEX { dwLength: size_of::<MEMORYSTATUSEX>() as u32, ..Default::default() };
    // SAFETY: the structure states its own size.
    (unsafe { GlobalMemoryStatusEx(&mut status) } != 0).then_some(status.ullTotalPhys)
}

/// Threads that share a core share its vector units, so a second one there gains nothing. Every op waits for its
/// slowest thread, so a Mac's efficiency cores are left out.
pub fn default_threads() -> NonZeroUsize {
    let allowed = std::thread::available_parallelism().unwrap_or(NonZeroUsize::MIN);
    let cores = performance_cores(sysctl).unwrap_or_else(num_cpus::get_physical);
    NonZeroUsize::new(cores).map_or(allowed, |cores| cores.min(allowed))
}

/// macOS lists its kinds of core as levels, the fastest first. The first alone would not do: an M5 Pro has 6 "Super"
/// cores and then 12 "Performance" ones. A later level without a name is taken for efficiency cores.
fn performance_cores(sysctl: impl Fn(&str) -> Option<Vec<u8>>) -> Option<usize> {
    let cores = |level: usize| {
        let bytes = sysctl(&format!("hw.perflevel{level}.physicalcpu"))?;
        Some(u32::from_ne_bytes(bytes.try_into().ok()?) as usize)
    };
    let is_fast = |level: &usize| {
        let name = sysctl(&format!("hw.perflevel{level}.name")).and_then(|bytes| name_from(&bytes));
        name.is_some_and(|name| name != "Efficiency")
    };
    Some(cores(0)? + (1..).take_while(is_fast).map_while(cores).sum::<usize>())
}

#[cfg(target_vendor = "apple")]
fn sysctl(key: &str) -> Option<Vec<u8>> {
    let (key, mut value) = (std::ffi::CString::new(key).ok()?, [0u8; 128]);
    let mut len = value.len();
    // SAFETY: the key ends in a NUL, and the call writes at most `len` bytes to `value`.
    let status = unsafe {
        libc::sysctlbyname(key.as_ptr(), value.as_mut_ptr().cast(), &mut len, std::ptr::null_mut(), 0)
    };
    value.get(..len).filter(|_| status == 0).map(<[u8]>::to_vec)
}

#[cfg(not(target_vendor = "apple"))]
fn sysctl(_: &str) -> Option<Vec<u8>> {
    None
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
    name_from(&sysctl("machdep.cpu.brand_string")?)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lowest_cgroup_above_the_process_limits_its_memory() {
        let limit = |cgroups: &str, files: &[(&str, &str)]| {
            cgroup_limit(|path| {
                let file = files.iter().find(|(name, _)| Path::new("/sys/fs/cgroup").join(name) == path);
                file.map(|(_, text)| *text)
                    .or(path.ends_with("self/cgroup").then_some(cgroups))
                    .map(Into::into)
            })
        };
        let service = [("a.slice/b.service/memory.max", "max\n"), ("a.slice/memory.max", "900\n")];
        assert_eq!(limit("0::/a.slice/b.service\n", &service), Some(900));
        assert_eq!(limit("0::/c.slice\n", &service), None);
        assert_eq!(limit("0::/\n", &[("memory.max", "700\n"), ("memory.high", "600\n")]), Some(600));
        let container = [("memory/memory.limit_in_bytes", "500\n")];
        assert_eq!(limit("5:cpu,cpuacct:/docker/1f\n4:memory:/docker/1f\n0::/\n", &container), Some(500));
        let mebibytes = [300, 1024, 16 << 10, 128 << 10].map(|bytes| usable_part(bytes << 20) >> 20);
        assert_eq!(mebibytes, [150, 768, 14 << 10, 124 << 10]);
    }

    /// Each level has its count of cores and its name, which is empty where the system gives none.
    fn cores_of(levels: &[(u32, &str)]) -> Option<usize> {
        performance_cores(|key| {
            let (level, field) = key.strip_prefix("hw.perflevel")?.split_once('.')?;
            let (count, name) = levels.get(level.parse::<usize>().ok()?)?;
            match field {
                "physicalcpu" => Some(count.to_ne_bytes().into()),
                "name" if !name.is_empty() => Some(format!("{name}\0").into()),
                _ => None,
            }
        })
    }

    #[test]
    fn only_efficiency_cores_are_left_out() {
        assert_eq!(cores_of(&[(8, "Performance"), (2, "Efficiency")]), Some(8));
        assert_eq!(cores_of(&[(4, ""), (4, "")]), Some(4));
        assert_eq!(cores_of(&[(4, "Super"), (6, "Efficiency")]), Some(4));
        assert_eq!(cores_of(&[(6, "Super"), (12, "Performance")]), Some(18));
        assert_eq!(cores_of(&[(2, "Super"), (4, "Performance"), (6, "Efficiency")]), Some(6));
        assert_eq!(cores_of(&[(6, "Standard")]), Some(6));
        assert_eq!(cores_of(&[]), None, "all physical cores count");
    }
}
