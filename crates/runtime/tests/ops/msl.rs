//! The ops through the MSL that a Mac would compile, built for this machine with fast math.

use pewter_gpu::{Profile, Target, Tier, Tuning};
use pewter_msl::Executor;

use crate::cases::{TABLES, decoder};
use crate::harness::draw::Share;
use crate::harness::{Runner, Subject, Table, check, failures};

/// A Mac's kernels, and the width of its simdgroups.
#[derive(Debug, Clone, Copy)]
struct Mac {
    profile: Profile,
    tier: Tier,
    width: usize,
    /// For [`Tuning::unmeasured`].
    option: usize,
}

impl Mac {
    fn new(profile: &str, width: usize) -> Self {
        let profile: Profile = profile.parse().unwrap();
        Self { profile, tier: profile.caps().tier(), width, option: 0 }
    }

    /// The portable tier, in the file's layout.
    fn intel() -> Self {
        Self::new("intel-uhd630", 32)
    }

    /// The subgroup tier, with repacked weights and the simdgroups of the older Radeons in its family.
    fn radeon() -> Self {
        Self::new("radeon-5500m", 64)
    }

    /// The matrix tier, in the file's layout.
    fn apple() -> Self {
        Self::new("apple-m1", 32)
    }

    /// It has no subject if clang is missing.
    fn subjects(self) -> Vec<Subject> {
        self.subjects_with(|executor| executor)
    }

    fn subjects_with(self, change: impl FnOnce(Executor) -> Executor) -> Vec<Subject> {
        let Self { profile, tier, width, option } = self;
        let mut target = Target::new(&profile.caps(), Some(tier));
        target.tuning.unmeasured = option;
        let name = format!("MSL for {profile}, {}, simdgroups of {width}, option {option}", target.tier);
        let (form, half_sums) = (crate::subjects::form(&target), target.tuning.half_sums || option > 0);
        let subject = |executor| Subject {
            half_sums,
            ..Subject::new(name, Runner::Backend(Box::new(change(executor))), form, Share::First)
        };
        Vec::from_iter(Executor::new(target.clone(), width).map(subject))
    }

    fn with_each_option(self) -> Vec<Subject> {
        (1..Tuning::MAX_OPTIONS).flat_map(|option| Self { option, ..self }.subjects()).collect()
    }
}

mod intel {
    test_graphs!(|table| table.check(&crate::harness::in_turns(super::Mac::intel().subjects(), 1)));
    test_calls!(|table| table.check(&super::Mac::intel().subjects()));
}

mod radeon {
    test_graphs!(|table| table.check(&crate::harness::in_turns(super::Mac::radeon().subjects(), 0)));
    test_calls!(|table| table.check(&super::Mac::radeon().subjects()));
}

mod apple {
    test_graphs!(|table| table.check(&super::Mac::apple().subjects()));
    test_calls!(|table| table.check(&super::Mac::apple().subjects()));
}

#[test]
fn every_option_of_apple_silicon() {
    check(&Mac::apple().with_each_option(), &decoder::tuned());
}

#[test]
fn every_option_of_a_radeon() {
    check(&Mac { width: 32, ..Mac::radeon() }.with_each_option(), &decoder::tuned());
}

#[test]
fn short_steps_are_exact_under_fast_math() {
    let macs = [Mac::new("firepro-d500", 64), Mac::intel(), Mac::radeon(), Mac::apple()];
    crate::exact::check(&Vec::from_iter(macs.into_iter().flat_map(Mac::subjects)));
}

/// They alone take no sums in f16.
#[test]
fn products_of_the_oldest_macs() {
    check(&Mac::new("firepro-d500", 64).subjects(), &decoder::products());
}

#[test]
#[ignore = "repeats most of the tests above"]
fn every_mac_in_every_tier() {
    let mut macs = Vec::new();
    for profile in Profile::ALL {
        for tier in Tier::ALL.into_iter().filter(|&tier| tier <= profile.caps().tier()) {
            let widths: &[usize] = if tier == Tier::Subgroup { &[32, 64] } else { &[32] };
            macs.extend(widths.iter().map(|&width| Mac { profile, tier, width, option: 0 }));
        }
    }
    let subjects = Vec::from_iter(macs.iter().flat_map(|mac| mac.subjects()));
    TABLES.iter().for_each(|(_, table)| table.check(&subjects));
    check(&subjects, &decoder::tuned());
    check(&Vec::from_iter(macs.into_iter().flat_map(Mac::with_each_option)), &decoder::tuned());
}

/// `PEWTER_TEST_MSL` has settings such as `profile=apple-m1,tier=subgroup,width=64,option=3,case=gated`, where
/// `case` is a table's name or a part of a graph's, and `option` may be `all`.
#[test]
#[ignore = "is run by hand, with PEWTER_TEST_MSL"]
fn chosen() {
    let settings = std::env::var("PEWTER_TEST_MSL").unwrap_or_default();
    let (mut mac, mut options, mut wanted) = (Mac { tier: Tier::Matrix, ..Mac::apple() }, 0..1, "");
    for setting in settings.split_terminator(',') {
        match setting.split_once('=') {
            Some(("profile", name)) => mac.profile = name.parse().unwrap(),
            Some(("tier", tier)) => mac.tier = tier.parse().unwrap(),
            Some(("width", width)) => mac.width = width.parse().unwrap(),
            Some(("option", "all")) => options = 0..Tuning::MAX_OPTIONS,
            Some(("option", number)) => options = number.parse().map(|option| option..option + 1).unwrap(),
            Some(("case", text)) => wanted = text,
            _ => panic!("{setting:?} sets none of profile, tier, width, option and case"),
        }
    }
    let subjects = Vec::from_iter(options.flat_map(|option| Mac { option, ..mac }.subjects()));
    let tables = [TABLES, &[("tuned", Table::Graphs(decoder::tuned))]].concat();
    if let Some((_, table)) = tables.iter().find(|(name, _)| *name == wanted) {
        return table.check(&subjects);
    }
    let graphs = tables
        .iter()
        .flat_map(|(_, table)| if let Table::Graphs(cases) = table { cases() } else { Vec::new() });
    let cases = Vec::from_iter(graphs.filter(|case| case.name.contains(wanted)));
    assert!(!cases.is_empty(), "no case has {wanted:?} in its name");
    check(&subjects, &cases);
}

/// The faults that a product of many rows shows once `edit` has changed Apple Silicon's MSL.
fn faults_of_a_product(edit: fn(String) -> String) -> Option<String> {
    let subjects = Mac::apple().subjects_with(|executor| executor.with_edit(edit));
    let cases =
        Vec::from_iter(decoder::weight_types().into_iter().filter(|case| case.name == "linear Q8_0 of 352"));
    (!subjects.is_empty()).then(|| failures(&subjects, &cases).concat())
}

#[test]
fn a_swapped_transpose_fails() {
    // This is what `coopLoadT` in the place of `coopLoad` becomes.
    let swap = |msl: String| {
        let swapped = |line: &str| match line.contains("NagaCooperativeLoad(&") {
            true => line.replace(", true);", ", false);") + "\n",
            false => format!("{line}\n"),
        };
        msl.lines().map(swapped).collect()
    };
    let Some(faults) = faults_of_a_product(swap) else { return };
    assert!(faults.contains("step 1, output 0, row 0: relative error"), "{faults}");
}

#[test]
fn a_missing_barrier_fails() {
    let weaken = |msl: String| match msl.contains("simdgroup_load") {
        true => msl.replace("metal::threadgroup_barrier(", "metal::simdgroup_barrier("),
        false => msl,
    };
    let Some(faults) = faults_of_a_product(weaken) else { return };
    assert!(faults.contains("step 1, output 0, row"), "{faults}");
}
