//! Takes cases to subjects, and compares each result with that of `pewter_cpu`'s reference.
//!
//! A case is a graph with its steps ([`Case`]), or one op on views amid poison ([`Call`]). A subject is a back end or a
//! device of the tensor library.

pub mod bounds;
pub mod call;
pub mod draw;
pub mod op;
pub mod random;
mod steps;

use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};

use pewter_graph::{Backend, DType};
use rayon::prelude::*;

use self::call::{Call, Memories, Written};
use self::draw::{Calls, Form, Reach, Share};
pub use self::steps::{Case, TABLE_ROWS, steps};

pub type Checked<T> = Result<T, Box<dyn std::error::Error>>;
/// Makes a call through the tensor library.
pub type Library = dyn Fn(&Call, &Memories) -> Checked<Written> + Send + Sync;

pub enum Runner {
    Backend(Box<dyn Backend>),
    Library(Box<Library>),
}

/// What is under test, and how coarse its arithmetic may be.
pub struct Subject {
    pub name: String,
    pub runner: Runner,
    pub reach: Reach,
    /// It may round the input of a quantised product to 8 bits.
    pub int8: bool,
    /// It may round the operands of a product to f16.
    pub f16: bool,
    /// It may do so, and sum a few products in f16, for a quantised weight.
    pub half_sums: bool,
    /// Whether it takes only the even cases of a table, or only the odd ones.
    pub turn: Option<usize>,
}

impl Subject {
    pub fn new(name: impl Into<String>, runner: Runner, form: Form, share: Share) -> Self {
        let (name, f16) = (name.into(), matches!(form, Form::Matrix | Form::MatrixAsOnMetal));
        Self { name, runner, reach: Reach { form, share }, int8: false, f16, half_sums: false, turn: None }
    }

    pub fn backend(&self) -> Option<&dyn Backend> {
        if let Runner::Backend(backend) = &self.runner { Some(&**backend) } else { None }
    }
}

/// For subjects that spend their time compiling: each takes every other case, unless `PEWTER_TEST_ALL_TIERS` is set.
pub fn in_turns(subjects: Vec<Subject>, first: usize) -> Vec<Subject> {
    let takes_turns = std::env::var_os("PEWTER_TEST_ALL_TIERS").is_none();
    (first..)
        .zip(subjects)
        .map(|(turn, subject)| Subject { turn: takes_turns.then_some(turn % 2), ..subject })
        .collect()
}

pub fn decode(dtype: DType, bytes: &[u8]) -> Vec<f32> {
    let mut values = vec![0.0; bytes.len() / dtype.block_bytes() * dtype.block_len()];
    pewter_graph::blocks::decode(dtype, bytes, &mut values);
    values
}

/// The largest error as a share of its limit, or nothing from a subject that cannot run the case.
pub type Outcome = Option<Checked<f32>>;

pub trait AnyCase: Display + Sync {
    /// Gives the function that tries it on a subject. The reference's work is shared by all calls of that.
    fn prepare(&self) -> impl FnMut(&Subject) -> Outcome;
}

fn outcomes(subjects: &[Subject], (index, case): (usize, &impl AnyCase)) -> Vec<Option<Result<f32, String>>> {
    let mut trial = case.prepare();
    let outcome = |subject: &Subject| {
        if subject.turn.is_some_and(|turn| turn != index % 2) {
            return None;
        }
        let outcome =
            catch_unwind(AssertUnwindSafe(|| trial(subject))).unwrap_or(Some(Err("a panic".into())));
        outcome.map(|outcome| outcome.map_err(|fault| format!("{case}\n  on {}: {fault}", subject.name)))
    };
    subjects.iter().map(outcome).collect()
}

pub fn failures(subjects: &[Subject], cases: &[impl AnyCase]) -> Vec<String> {
    if subjects.is_empty() || cases.is_empty() {
        return Vec::new();
    }
    // In one pool for all tests, every thread would wait for the same device, which compiles one kernel at a time.
    let pool = rayon::ThreadPoolBuilder::new().build().unwrap();
    let results: Vec<_> =
        pool.install(|| cases.par_iter().enumerate().map(|case| outcomes(subjects, case)).collect());
    for (index, subject) in subjects.iter().enumerate() {
        let ran = || results.iter().filter_map(|outcomes| outcomes[index].as_ref());
        let (count, worst) = (ran().count(), 100.0 * ran().flatten().copied().fold(0.0, f32::max));
        println!("{}: {count} cases, the largest passing error is {worst:.0}% of its limit", subject.name);
    }
    results.into_iter().flatten().flatten().filter_map(Result::err).collect()
}

#[track_caller]
pub fn check(subjects: &[Subject], cases: &[impl AnyCase]) {
    let failures = failures(subjects, cases);
    let shown = failures[..failures.len().min(20)].join("\n\n");
    assert!(failures.is_empty(), "{} failures:\n\n{shown}", failures.len());
}

/// One case after another on this thread, for a test that looks at what the subject logs or counts.
#[track_caller]
pub fn check_in_order(subject: Subject, cases: &[impl AnyCase]) {
    for case in cases {
        let outcome = outcomes(std::slice::from_ref(&subject), (0, case)).remove(0);
        outcome.expect("the tensor library runs no graphs").unwrap_or_else(|fault| panic!("{fault}"));
    }
}

#[derive(Clone, Copy)]
pub enum Table {
    Graphs(fn() -> Vec<Case>),
    Calls(fn(&mut Calls)),
}

impl Table {
    #[track_caller]
    pub fn check(self, subjects: &[Subject]) {
        match self {
            Self::Graphs(cases) => check(subjects, &cases()),
            Self::Calls(draw) => {
                for subjects in subjects.chunk_by(|a, b| a.reach == b.reach) {
                    check(subjects, &Calls::of(draw, subjects[0].reach));
                }
            }
        }
    }
}
