//! A user's library of precompiled kernels. Whatever is wrong with it costs one line of warning.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::manifest::{self, Entry, METALLIB, Manifest};
use super::{checksum, read};
use crate::device::Reporter;
use crate::{Api, Gpu};

const MAX_BYTES: usize = 256 << 20;

pub struct Library {
    path: PathBuf,
    /// By entry point.
    kernels: HashMap<String, Code>,
    /// It covers all that can reach the driver.
    pub checksum: String,
    used: AtomicUsize,
    /// It has held every kernel of some graph.
    fits: AtomicBool,
    abandoned: AtomicBool,
    warned: Once,
}

enum Code {
    SpirV(Vec<u32>),
    /// The whole .metallib, which its kernels share.
    Metal(wgpu::ShaderModule),
}

impl Library {
    /// `path` is an exported folder, its manifest, or a .metallib with the manifest beside it.
    pub fn open(device: &wgpu::Device, reporter: &Reporter, path: &Path) -> Option<Self> {
        let mut library = Self {
            path: path.into(),
            kernels: HashMap::new(),
            checksum: String::new(),
            used: AtomicUsize::new(0),
            fits: AtomicBool::new(false),
            abandoned: AtomicBool::new(false),
            warned: Once::new(),
        };
        if let Err(problem) = library.load(device, reporter) {
            library.warn(&problem);
        }
        (!library.kernels.is_empty()).then_some(library)
    }

    fn load(&mut self, device: &wgpu::Device, reporter: &Reporter) -> Result<(), String> {
        let path = &self.path.clone();
        let is_folder = path.metadata().map_err(|error| format!("it cannot be read: {error}"))?.is_dir();
        let (manifest, metallib) = match path.extension() {
            _ if is_folder => (path.join(manifest::FILE), path.join(METALLIB)),
            Some(extension) if extension == "json" => (path.clone(), path.with_file_name(METALLIB)),
            _ => (path.with_file_name(manifest::FILE), path.clone()),
        };
        let Manifest { target, kernels, .. } = Manifest::parse(&read_part(&manifest)?)?;
        let api =
            if device.adapter_info().backend == wgpu::Backend::Metal { Api::Metal } else { Api::Vulkan };
        let needed = manifest::target_name(api);
        if target != needed {
            return Err(format!("its target is {target:?}, but this GPU needs {needed:?}"));
        }
        if kernels.is_empty() {
            return Err("it lists no kernel".into());
        }
        match api {
            Api::Metal => self.load_metal(device, reporter, &metallib, &kernels),
            Api::Vulkan => self.load_spirv(&manifest, &kernels),
        }
    }

    /// Keeps the sound kernels even when some are not.
    fn load_spirv(&mut self, manifest: &Path, entries: &[Entry]) -> Result<(), String> {
        let (mut result, mut sound) = (Ok(()), String::new());
        for entry in entries {
            match read_part(&manifest.with_file_name(&entry.file)) {
                Ok(bytes) if checksum(&bytes) == entry.sha256 => {
                    let words = bytes.as_chunks().0.iter().copied().map(u32::from_le_bytes).collect();
                    self.kernels.insert(entry.name.clone(), Code::SpirV(words));
                    sound.extend([entry.name.as_str(), &entry.sha256]);
                }
                Ok(_) => result = result.and(Err(format!("{:?} does not match its checksum", entry.file))),
                Err(problem) => result = result.and(Err(problem)),
            }
        }
        self.checksum = checksum(sound.as_bytes());
        result
    }

    fn load_metal(
        &mut self,
        device: &wgpu::Device,
        reporter: &Reporter,
        path: &Path,
        entries: &[Entry],
    ) -> Result<(), String> {
        let bytes = read_part(path)?;
        let entry_points = entries.iter().map(|entry| wgpu::PassthroughShaderEntryPoint {
            name: entry.name.as_str().into(),
            workgroup_size: entry.workgroup_size.into(),
        });
        let descriptor = wgpu::ShaderModuleDescriptorPassthrough {
            entry_points: entry_points.collect(),
            metallib: Some(bytes.as_slice().into()),
            ..Default::default()
        };
        // SAFETY: Metal checks the file. A function's name holds the hash of the WGSL that it was
        // made from, which fixes its bindings.
        let load = || Ok(unsafe { device.create_shader_module_passthrough(descriptor) });
        let module = bytes.starts_with(b"MTLB").then(|| reporter.guarded("loading a library", load).ok());
        let module = module.flatten().ok_or("it is not a .metallib that this Mac can load")?;
        self.kernels.extend(entries.iter().map(|entry| (entry.name.clone(), Code::Metal(module.clone()))));
        let sizes: Vec<_> = entries.iter().map(|entry| (&entry.name, entry.workgroup_size)).collect();
        self.checksum = checksum(format!("{} {sizes:?}", checksum(&bytes)).as_bytes());
        Ok(())
    }

    /// What `build` makes of the library's module and entry point for this WGSL, if there is one and it works.
    pub fn build<T>(
        &self,
        device: &wgpu::Device,
        reporter: &Reporter,
        (template, wgsl): (&str, &str),
        build: impl FnOnce(&wgpu::ShaderModule, &str) -> T,
    ) -> Option<T> {
        let name = manifest::entry_point(template, wgsl);
        let code = self.kernels.get(&name).filter(|_| !self.abandoned.load(Relaxed))?;
        let built = reporter.guarded("loading a kernel", || {
            let module = match code {
                Code::Metal(module) => module.clone(),
                Code::SpirV(words) => {
                    // Only Metal reads the size.
                    let entry = wgpu::PassthroughShaderEntryPoint {
                        name: name.as_str().into(),
                        workgroup_size: (1, 1, 1),
                    };
                    let descriptor = wgpu::ShaderModuleDescriptorPassthrough {
                        entry_points: vec![entry].into(),
                        spirv: Some(words.into()),
                        ..Default::default()
                    };
                    // SAFETY: by the checksums, this is what `export` made of the same WGSL.
                    unsafe { device.create_shader_module_passthrough(descriptor) }
                }
            };
            Ok(build(&module, &name))
        });
        let built =
            built.inspect_err(|_| self.warn(&format!("the driver cannot load its kernel {name}"))).ok()?;
        self.used.fetch_add(1, Relaxed);
        Some(built)
    }

    /// How many kernels it has supplied.
    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    /// Warns if it supplied too few of a graph's new kernels. After it has fitted a model, it is not
    /// blamed for lacking the self-check's.
    pub fn judge(&self, supplied: usize, wanted: usize) {
        if supplied >= wanted {
            self.fits.store(true, Relaxed);
        } else if !self.fits.load(Relaxed) {
            let lacking = wanted - supplied;
            self.warn(&format!(
                "it lacks {lacking} of {wanted} kernels, being for another model, GPU or version of Pewter"
            ));
        }
    }

    /// Stops using it after the driver hung, and tells whether it was in use until now.
    pub fn abandon(&self) -> bool {
        self.warn("the driver hung while it was in use");
        !self.abandoned.swap(true, Relaxed)
    }

    fn warn(&self, problem: &str) {
        self.warned.call_once(|| {
            tracing::warn!(
                "compiling from source in place of the shader library {}: {problem}; \
                 make it again with `pewter shaders export`",
                self.path.display()
            );
        });
    }
}

fn read_part(path: &Path) -> Result<Vec<u8>, String> {
    let name = path.file_name().unwrap_or_default();
    read(path, MAX_BYTES).map_err(|error| format!("{name:?} cannot be read: {error}"))
}

impl Gpu {
    /// How many kernels have come from [`crate::Options::shader_library`], or `None` if none is loaded.
    pub fn library_kernels(&self) -> Option<usize> {
        self.device.compiler.library().map(Library::used)
    }
}
