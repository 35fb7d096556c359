//! The pipeline cache and the shader library, sound and damaged, on the best Vulkan device.
#![cfg(not(target_vendor = "apple"))]

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock, Mutex, PoisonError};
use std::time::SystemTime;

use pewter_gpu::{Adapter, Faults, Gpu, Options, Profile, Target, Tier};
use pewter_graph::{Backend, Builder, DType, Function, Graph, Rows, Segment, Shape, Step, Token, Weight};
use tempfile::{TempDir, tempdir};
use tracing::span;

const WIDTH: usize = 40;

type Damage = fn(&Path);

fn adapter() -> Option<&'static Adapter> {
    static BEST: LazyLock<Option<Adapter>> = LazyLock::new(|| pewter_gpu::adapters().into_iter().next());
    if BEST.is_none() {
        pewter_testing::skip("a GPU adapter");
    }
    BEST.as_ref()
}

/// `(a + b) * b`, in two kernels. The fence is a third.
fn graph(width: usize) -> Graph {
    let mut g = Builder::new();
    let [a, b] = [0, 1].map(|_| g.input(Shape::new(Rows::Tokens, &[width])));
    let sum = g.add(a, b).unwrap();
    let product = g.map(Function::Mul, &[sum, b]).unwrap();
    g.output(product).unwrap();
    g.finish()
}

#[derive(Clone, Default)]
struct Warnings(Arc<Mutex<Vec<String>>>);

impl tracing::Subscriber for Warnings {
    fn enabled(&self, metadata: &tracing::Metadata) -> bool {
        *metadata.level() <= tracing::Level::WARN
    }

    fn event(&self, event: &tracing::Event) {
        event.record(&mut |_: &tracing::field::Field, value: &dyn std::fmt::Debug| {
            self.0.lock().unwrap().push(format!("{value:?}"))
        });
    }

    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

#[derive(Debug)]
struct Outcome {
    from_source: usize,
    from_library: Option<usize>,
    warnings: Vec<String>,
    fingerprint: u64,
}

fn answer(gpu: &Gpu, graph: &Graph, inputs: &[&[f32]]) -> Vec<f32> {
    let mut program = gpu.compile(graph).unwrap();
    let segments = vec![Segment { len: 1, position: 0, pages: vec![0], ..Segment::default() }];
    let step = Step { tokens: vec![Token::Id(0)], segments, ..Step::default() };
    program.reserve(step.needs()).unwrap();
    for (&input, values) in graph.inputs().iter().zip(inputs) {
        program.write(input, bytemuck::cast_slice(values)).unwrap();
    }
    program.submit(&step, graph.outputs()).unwrap();
    bytemuck::pod_collect_to_vec(&program.wait().unwrap()[0])
}

/// Runs the graph on a newly opened device and checks its answer.
fn run(adapter: &Adapter, options: Options) -> Outcome {
    // Warnings come from any thread, so one run at a time listens.
    static LISTENER: LazyLock<Mutex<Warnings>> = LazyLock::new(|| {
        let warnings = Warnings::default();
        tracing::subscriber::set_global_default(warnings.clone()).unwrap();
        Mutex::new(warnings)
    });
    let listener = LISTENER.lock().unwrap_or_else(PoisonError::into_inner);
    let compiled = Arc::new(AtomicUsize::new(0));
    let counter = compiled.clone();
    let count = move |_: &str, source| {
        counter.fetch_add(1, Ordering::Relaxed);
        source
    };
    let faults = Faults { edit_kernel: Some(Arc::new(count)), ..Faults::default() };
    let (gpu, graph) = (adapter.open(&Options { faults, ..options }).unwrap(), graph(WIDTH));
    let a: Vec<f32> = (0..WIDTH).map(|at| at as f32).collect();
    assert_eq!(answer(&gpu, &graph, &[&a, &[3.0; WIDTH]]), Vec::from_iter(a.iter().map(|a| (a + 3.0) * 3.0)));
    let warnings = std::mem::take(&mut *listener.0.lock().unwrap());
    let from_source = compiled.load(Ordering::Relaxed);
    Outcome { from_source, from_library: gpu.library_kernels(), warnings, fingerprint: gpu.fingerprint() }
}

fn with_library(adapter: &Adapter, path: &Path) -> Outcome {
    run(adapter, Options { shader_library: Some(path.into()), ..Options::default() })
}

fn export(target: &Target, width: usize) -> TempDir {
    let folder = tempdir().unwrap();
    pewter_gpu::export(&graph(width), target, folder.path()).unwrap();
    folder
}

fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|own| own == extension)).collect()
}

fn edit(path: &Path, change: impl FnOnce(&mut Vec<u8>)) {
    let mut bytes = fs::read(path).unwrap();
    change(&mut bytes);
    fs::write(path, bytes).unwrap();
}

fn replace(path: &Path, old: &str, new: &str) {
    let text = fs::read_to_string(path).unwrap();
    assert!(text.contains(old), "{text}");
    fs::write(path, text.replace(old, new)).unwrap();
}

#[test]
fn exported_spirv_runs_in_place_of_the_source() {
    let Some(adapter) = adapter() else { return };
    let (folder, plain) =
        (export(&Target::new(adapter.caps(), None), WIDTH), run(adapter, Options::default()));
    assert_eq!((plain.from_source, plain.from_library), (3, None));
    for path in [folder.path(), &folder.path().join("manifest.json")] {
        let outcome = with_library(adapter, path);
        assert_eq!(
            (outcome.from_source, outcome.from_library, outcome.warnings.len()),
            (0, Some(3), 0),
            "{outcome:?}"
        );
        assert_ne!(outcome.fingerprint, plain.fingerprint);
    }
}

#[test]
fn a_damaged_kernel_alone_is_compiled_from_source() {
    let Some(adapter) = adapter() else { return };
    let damages: [(Damage, &str); 4] = [
        (|path| edit(path, |bytes| bytes[200] ^= 1), "does not match its checksum"),
        (|path| edit(path, |bytes| bytes.truncate(101)), "does not match its checksum"),
        (|path| edit(path, Vec::clear), "it is empty"),
        (|path| fs::remove_file(path).unwrap(), "cannot be read"),
    ];
    let target = Target::new(adapter.caps(), None);
    let sound = with_library(adapter, export(&target, WIDTH).path());
    for (damage, message) in damages {
        let folder = export(&target, WIDTH);
        damage(&files(folder.path(), "spv")[0]);
        let outcome = with_library(adapter, folder.path());
        assert_eq!((outcome.from_source, outcome.from_library), (1, Some(2)), "{outcome:?}");
        assert!(matches!(&outcome.warnings[..], [only] if only.contains(message)), "{outcome:?}");
        assert_ne!(outcome.fingerprint, sound.fingerprint);
    }
}

#[test]
fn an_unusable_library_costs_one_warning() {
    let Some(adapter) = adapter() else { return };
    let target = Target::new(adapter.caps(), None);
    let damaged = |damage: Damage| {
        let folder = export(&target, WIDTH);
        damage(&folder.path().join("manifest.json"));
        folder
    };
    for (folder, message) in [
        (damaged(|manifest| fs::remove_dir_all(manifest.parent().unwrap()).unwrap()), "it cannot be read"),
        (tempdir().unwrap(), "\"manifest.json\" cannot be read"),
        (damaged(|manifest| edit(manifest, Vec::clear)), "it is empty"),
        (damaged(|manifest| edit(manifest, |bytes| bytes.truncate(300))), "is damaged"),
        (damaged(|manifest| replace(manifest, "\"format\": 1", "\"format\": 2")), "it has format 2"),
        (damaged(|manifest| replace(manifest, " 256,", " 128,")), "does not match its checksum"),
        (export(&Target::new(&Profile::ALL[0].caps(), None), WIDTH), "this GPU needs \"spirv\""),
    ] {
        let outcome = with_library(adapter, folder.path());
        assert_eq!((outcome.from_source, outcome.from_library.unwrap_or(0)), (3, 0), "{outcome:?}");
        assert!(
            matches!(&outcome.warnings[..], [only] if only.contains(message) && !only.contains('\n')),
            "{outcome:?}"
        );
    }
}

#[test]
fn a_library_for_another_model_supplies_only_the_fence() {
    let Some(adapter) = adapter() else { return };
    let outcome = with_library(adapter, export(&Target::new(adapter.caps(), None), WIDTH + 1).path());
    assert_eq!((outcome.from_source, outcome.from_library), (2, Some(1)), "{outcome:?}");
    assert!(matches!(&outcome.warnings[..], [only] if only.contains("lacks 2 of 2 kernels")), "{outcome:?}");
}

#[test]
fn a_library_holds_the_products_of_the_highest_and_lowest_tiers() {
    let Some(adapter) = adapter() else { return };
    // Each Q8_0 block has a scale of 1 and small whole weights.
    let weight = |row: usize, column: usize| ((row + 3 * column) % 7) as i8 - 3;
    let block = |row| [0x00, 0x3c].into_iter().chain((0..32).map(move |column| weight(row, column) as u8));
    let bytes: Vec<u8> = (0..16).flat_map(block).collect();
    let mut g = Builder::new();
    let x = g.input(Shape::new(Rows::Fixed(8), &[32]));
    let matrix = g.weight(Weight::new("matrix", DType::Q8_0, &[16, 32], Arc::new(bytes), 0).unwrap());
    let product = g.linear(x, matrix, None).unwrap();
    g.output(product).unwrap();
    let (graph, folder) = (g.finish(), tempdir().unwrap());
    let inputs: Vec<f32> = (0..8 * 32).map(|at| (at % 5) as f32).collect();
    let dot =
        |at: usize| (0..32).map(|k| inputs[at / 16 * 32 + k] * f32::from(weight(at % 16, k))).sum::<f32>();

    let target = Target::new(adapter.caps(), None);
    let exported = pewter_gpu::export(&graph, &target, folder.path()).unwrap();
    let faults = Faults { edit_kernel: Some(Arc::new(|_, _| "not WGSL".into())), ..Faults::default() };
    let gpu = adapter
        .open(&Options { shader_library: Some(exported.library), faults, ..Options::default() })
        .unwrap();
    for tier in [Tier::Portable, target.tier] {
        for (at, found) in answer(&gpu.with_tier(tier), &graph, &[&inputs]).into_iter().enumerate() {
            assert!((found - dot(at)).abs() < 0.05, "{found} for {} at {at}, tier {tier}", dot(at));
        }
    }
}

fn with_cache(adapter: &Adapter, folder: &Path) {
    let outcome = run(adapter, Options { cache_dir: Some(folder.into()), ..Options::default() });
    assert!(outcome.warnings.is_empty(), "{outcome:?}");
}

/// Runs with the cache, and tells whether that wrote its file.
fn is_rewritten(adapter: &Adapter, file: &Path) -> bool {
    fs::File::options().write(true).open(file).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
    with_cache(adapter, file.parent().unwrap());
    file.metadata().unwrap().modified().unwrap() != SystemTime::UNIX_EPOCH
}

/// Changes the driver's data and keeps the checksum right, as if another driver had written it.
fn edit_under_checksum(file: &Path, change: fn(&mut [u8])) {
    use sha2::Digest;
    edit(file, |bytes| {
        let mut data = bytes.split_off(bytes.iter().position(|&byte| byte == b'\n').unwrap() + 1);
        change(&mut data);
        let checksum: String = sha2::Sha256::digest(&data).iter().map(|byte| format!("{byte:02x}")).collect();
        *bytes = [format!("pewter-pipeline-cache 1 {checksum}\n").into_bytes(), data].concat();
    });
}

#[test]
fn a_sound_cache_is_kept_and_any_other_is_replaced() {
    let Some(adapter) = adapter() else { return };
    let home = tempdir().unwrap();
    let folder = home.path().join("new/folder");
    with_cache(adapter, &folder);
    let file = &files(&folder, "bin")[0];
    edit_under_checksum(file, |_| {});
    assert!(!is_rewritten(adapter, file));
    let damages: [Damage; 6] = [
        |file| edit(file, Vec::clear),
        |file| edit(file, |bytes| bytes.truncate(bytes.len() - 1)),
        |file| edit(file, |bytes| *bytes.last_mut().unwrap() ^= 1),
        |file| edit(file, |bytes| bytes["pewter-pipeline-cache ".len()] = b'2'),
        // The device and the driver's key, in wgpu's header.
        |file| edit_under_checksum(file, |data| data[20] ^= 1),
        |file| edit_under_checksum(file, |data| data[40] ^= 1),
    ];
    for (index, damage) in damages.into_iter().enumerate() {
        damage(file);
        assert!(is_rewritten(adapter, file), "damage {index}");
    }
    assert!(!is_rewritten(adapter, file));
    assert_eq!(folder.read_dir().unwrap().count(), 1);
}

#[test]
fn an_unwritable_cache_costs_nothing() {
    let Some(adapter) = adapter() else { return };
    let folder = tempdir().unwrap();
    with_cache(adapter, folder.path());
    let file = &files(folder.path(), "bin")[0];
    // Unlike permissions, these obstacles stop root too.
    with_cache(adapter, &file.join("under a file"));
    fs::remove_file(file).unwrap();
    fs::create_dir(file).unwrap();
    with_cache(adapter, folder.path());
    assert_eq!(folder.path().read_dir().unwrap().count(), 1);
}
