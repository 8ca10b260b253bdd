//! The settings, and the environment variables that give them.

use std::num::NonZeroU64;
use std::time::Duration;

use log::LevelFilter;

use te_overlap_device::{DeviceInfo, DeviceKind, Error, Result, Sharing};
use te_overlap_plan::{AllGather, Topology};
use te_overlap_userbuffers::{Backend, Config, FirstContact, MIN_RATE, OnFailure, SharingChoice};
use te_overlap_userbuffers::{DEFAULT_TIMEOUT, Variables, environment, hardware_of};

/// What runs the GEMM of an all-gather + GEMM or a GEMM + sum.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GemmChoice {
    /// Whichever the cost model expects to be faster.
    Auto,
    /// The caller's GEMM, in pieces.
    Library,
    /// te-overlap's own kernel wherever it applies.
    Fused,
}

/// The settings of a group. `docs/configuration.md` describes the variables.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    /// `TE_OVERLAP_DEVICE`; `None` for `auto`.
    pub device: Option<DeviceKind>,
    /// `TE_OVERLAP_BACKEND`.
    pub backend: Backend,
    /// `TE_OVERLAP_SHARING`.
    pub sharing: SharingChoice,
    /// `TE_OVERLAP_MULTICAST`, unless `UB_SKIPMC` forbids it.
    pub multicast: bool,
    /// `TE_OVERLAP_ON_FAILURE`.
    pub on_failure: OnFailure,
    /// `TE_OVERLAP_FIRST_CONTACT`.
    pub first_contact: FirstContact,
    /// `TE_OVERLAP_CHECK`: one in so many calls is made again by NCCL and a library's GEMM.
    pub check: Option<NonZeroU64>,
    /// `UB_TIMEOUT`; `None` waits for ever.
    pub timeout: Option<Duration>,
    /// Whether `UB_TIMEOUT` is set, and so outranks the timeout of the job's process group.
    pub(crate) has_own_timeout: bool,
    /// How long a tile of the fused GEMM may wait for its rows. It holds SMs that the peer may need
    /// indirectly, so it then gives up and leaves the waiting to a stream.
    pub tile_timeout: Duration,
    /// `TE_OVERLAP_LINK_GBPS`; `None` goes by the topology.
    pub link_gbps: Option<f64>,
    /// `TE_OVERLAP_COST_MODEL`; `None` goes by the GPU's generation.
    pub cost_model: Option<te_overlap_plan::Fit>,
    /// `TE_OVERLAP_ALL_GATHER`.
    pub all_gather: AllGather,
    /// `TE_OVERLAP_GEMM`.
    pub gemm: GemmChoice,
    /// `TE_OVERLAP_CUTS=finest`: cut every GEMM into many pieces, whatever that costs.
    pub finest_cuts: bool,
    /// `NVTE_EXT_MARGIN_SM`: SMs that GEMMs leave to others.
    pub margin_sms: usize,
    /// `TE_OVERLAP_LOG`, or `info` under `NVTE_UBDEBUG`.
    pub log: LevelFilter,
    /// `TE_OVERLAP_TEST_HOST_AS_GPU`, for this project's tests alone. The host device then follows
    /// `on_failure` and `margin_sms`, and under TE's interfaces calls the program's
    /// `nvte_cublas_gemm`.
    #[doc(hidden)]
    pub host_as_gpu: bool,
    /// `TE_OVERLAP_TEST_SEPARATE_HOSTS`, for this project's tests alone. The ranks then share no
    /// signal page.
    #[doc(hidden)]
    pub separate_hosts: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self::parse(&|_| None).expect("every variable has a default")
    }
}

/// How many of [`Settings::variables`] all ranks must have the same values for.
const SHARED_VARIABLES: usize = 7;

const DEVICES: &[(&str, Option<DeviceKind>)] = &[
    ("auto", None),
    ("cuda", Some(DeviceKind::Cuda)),
    ("host", Some(DeviceKind::Host)),
];
const BACKENDS: &[(&str, Backend)] = &[
    ("auto", Backend::Auto),
    ("userbuffers", Backend::Userbuffers),
    ("nccl", Backend::Nccl),
    ("cublasmp", Backend::CublasMp),
];
const SHARINGS: &[(&str, SharingChoice)] = &[
    ("auto", SharingChoice::Auto),
    ("descriptor", SharingChoice::Prefer(Sharing::Descriptor)),
    ("fabric", SharingChoice::Prefer(Sharing::Fabric)),
    ("ipc", SharingChoice::Prefer(Sharing::Ipc)),
    ("off", SharingChoice::Off),
];
const ALL_GATHERS: &[(&str, AllGather)] = &[
    ("auto", AllGather::Auto),
    ("direct", AllGather::Direct),
    ("ring", AllGather::Ring),
];
const FAILURES: &[(&str, OnFailure)] = &[
    ("abort", OnFailure::Abort),
    ("nan", OnFailure::Nan),
    ("restart", OnFailure::Restart),
];
const FIRST_CONTACTS: &[(&str, FirstContact)] = &[
    ("auto", FirstContact::Auto),
    ("always", FirstContact::Always),
    ("off", FirstContact::Off),
];
const GEMMS: &[(&str, GemmChoice)] = &[
    ("auto", GemmChoice::Auto),
    ("library", GemmChoice::Library),
    ("fused", GemmChoice::Fused),
];
const CUTS: &[(&str, bool)] = &[("auto", false), ("finest", true)];
const LEVELS: &[(&str, LevelFilter)] = &[
    ("off", LevelFilter::Off),
    ("error", LevelFilter::Error),
    ("warn", LevelFilter::Warn),
    ("info", LevelFilter::Info),
    ("debug", LevelFilter::Debug),
];

impl Settings {
    /// Reads the environment. An unset or empty variable has its default.
    pub fn from_env() -> Result<Self> {
        Self::parse(&environment)
    }

    /// Reads `TE_OVERLAP_DEVICE` alone.
    pub fn device_from_env() -> Result<Option<DeviceKind>> {
        Variables(&environment).choice("TE_OVERLAP_DEVICE", DEVICES, None)
    }

    /// Reads `TE_OVERLAP_LOG` alone.
    pub fn log_from_env() -> Result<LevelFilter> {
        Variables(&environment).choice("TE_OVERLAP_LOG", LEVELS, LevelFilter::Warn)
    }

    fn parse(lookup: &dyn Fn(&str) -> Option<String>) -> Result<Self> {
        let vars = Variables(lookup);
        let level = lookup("NVTE_UBDEBUG").map_or(LevelFilter::Warn, |_| LevelFilter::Info);
        let is_speed = |gbps: &f64| (MIN_RATE..=1e6).contains(gbps);
        let speed = |it: &str| it.parse().ok().filter(is_speed).map(Some);
        let count = |it: &str| it.parse().ok();
        let multicast = vars.switch("TE_OVERLAP_MULTICAST")?;
        let forbidden = vars.switch("UB_SKIPMC")?;
        let timeout = vars.timeout("UB_TIMEOUT")?;
        Ok(Self {
            device: choice("TE_OVERLAP_DEVICE", DEVICES, &vars)?,
            backend: choice("TE_OVERLAP_BACKEND", BACKENDS, &vars)?,
            sharing: choice("TE_OVERLAP_SHARING", SHARINGS, &vars)?,
            multicast: multicast && !forbidden,
            on_failure: choice("TE_OVERLAP_ON_FAILURE", FAILURES, &vars)?,
            first_contact: choice("TE_OVERLAP_FIRST_CONTACT", FIRST_CONTACTS, &vars)?,
            check: vars.period("TE_OVERLAP_CHECK")?,
            timeout: timeout.unwrap_or(Some(DEFAULT_TIMEOUT)),
            has_own_timeout: timeout.is_some(),
            tile_timeout: Duration::from_millis(10),
            link_gbps: vars.value("TE_OVERLAP_LINK_GBPS", "a speed in GB/s", speed, None)?,
            cost_model: cost_model(lookup("TE_OVERLAP_COST_MODEL"))?,
            all_gather: choice("TE_OVERLAP_ALL_GATHER", ALL_GATHERS, &vars)?,
            gemm: choice("TE_OVERLAP_GEMM", GEMMS, &vars)?,
            finest_cuts: choice("TE_OVERLAP_CUTS", CUTS, &vars)?,
            margin_sms: vars.value("NVTE_EXT_MARGIN_SM", "a number of SMs", count, 0)?,
            log: vars.choice("TE_OVERLAP_LOG", LEVELS, level)?,
            host_as_gpu: vars.switch("TE_OVERLAP_TEST_HOST_AS_GPU")?,
            separate_hosts: vars.switch("TE_OVERLAP_TEST_SEPARATE_HOSTS")?,
        })
    }

    /// The part that concerns the protocol between the ranks, for a rank on `device`.
    pub(crate) fn config(&self, device: &DeviceInfo) -> Config {
        let gpu = hardware_of(device);
        let fitted = self.cost_model.map_or(gpu, |fit| fit.apply(gpu));
        let mut hardware = fitted.on(&Topology::ALONE, self.all_gather);
        hardware.sms -= self.margin_sms;
        Config {
            backend: self.backend,
            sharing: self.sharing,
            multicast: self.multicast,
            on_failure: self.on_failure,
            first_contact: self.first_contact,
            timeout: self.timeout,
            separate_hosts: self.separate_hosts,
            hardware: hardware.with_link_gbps(self.link_gbps.unwrap_or(hardware.link_gbps)),
            link_gbps: self.link_gbps,
            all_gather: self.all_gather,
            terms: self.variables()[..SHARED_VARIABLES].into(),
        }
    }

    /// Each variable, with the value that stands for these settings.
    pub fn variables(&self) -> [(&'static str, String); 15] {
        fn word<T: PartialEq>(table: &[(&str, T)], value: T) -> String {
            let entry = table.iter().find(|entry| entry.1 == value);
            entry.map_or("", |entry| entry.0).into()
        }
        let cost_model = self.cost_model.map(|fit| fit.to_string());
        let cost_model = cost_model.unwrap_or("by GPU".into());
        let link = self.link_gbps.map(|gbps| gbps.to_string());
        let link = link.unwrap_or("by the topology".into());
        let timeout = self.timeout.map(|time| format!("{}s", time.as_secs_f64()));
        let check = self.check.map_or(0, NonZeroU64::get);
        let first_contact = word(FIRST_CONTACTS, self.first_contact);
        [
            ("TE_OVERLAP_BACKEND", word(BACKENDS, self.backend)),
            ("TE_OVERLAP_SHARING", word(SHARINGS, self.sharing)),
            ("TE_OVERLAP_MULTICAST", u8::from(self.multicast).to_string()),
            ("TE_OVERLAP_ON_FAILURE", word(FAILURES, self.on_failure)),
            ("TE_OVERLAP_ALL_GATHER", word(ALL_GATHERS, self.all_gather)),
            ("TE_OVERLAP_CUTS", word(CUTS, self.finest_cuts)),
            ("TE_OVERLAP_CHECK", check.to_string()),
            // Ranks must agree on those above, and may differ in the rest.
            ("TE_OVERLAP_COST_MODEL", cost_model),
            ("TE_OVERLAP_DEVICE", word(DEVICES, self.device)),
            ("TE_OVERLAP_FIRST_CONTACT", first_contact),
            ("TE_OVERLAP_GEMM", word(GEMMS, self.gemm)),
            ("TE_OVERLAP_LINK_GBPS", link),
            ("TE_OVERLAP_LOG", word(LEVELS, self.log)),
            ("NVTE_EXT_MARGIN_SM", self.margin_sms.to_string()),
            ("UB_TIMEOUT", timeout.unwrap_or("0".into())),
        ]
    }
}

/// The default is the first in `table`.
fn choice<T: Copy>(name: &str, table: &[(&str, T)], vars: &Variables) -> Result<T> {
    vars.choice(name, table, table[0].1)
}

fn cost_model(text: Option<String>) -> Result<Option<te_overlap_plan::Fit>> {
    let text = text.filter(|text| !text.trim().is_empty());
    text.map(|text| text.parse()).transpose().map_err(|cause| {
        Error::Invalid(format!(
            "TE_OVERLAP_COST_MODEL must be what `te-overlap bench --fit` prints: {cause}"
        ))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    fn with(variables: &[(&str, &str)]) -> Result<Settings> {
        let entry = |name: &str| variables.iter().find(|entry| entry.0 == name);
        Settings::parse(&|name| entry(name).map(|entry| entry.1.into()))
    }

    #[test]
    fn timeouts_mean_what_they_say() {
        let cases = [
            ("", 1800.0),
            ("30min", 1800.0),
            ("2 Hours\r\n", 7200.0),
            ("\"90 sec\"", 90.0),
            (" 7 ", 7.0),
            ("2m", 120.0),
            ("250ms", 0.25),
            ("1.5 H", 5400.0),
        ];
        for (text, seconds) in cases {
            let timeout = with(&[("UB_TIMEOUT", text)]).unwrap().timeout;
            assert_eq!(timeout, Some(Duration::from_secs_f64(seconds)), "{text}");
        }
        assert_eq!(with(&[("UB_TIMEOUT", "0")]).unwrap().timeout, None);
        for text in ["soon", "-1", "nan", "inf", "1e300", "m", "2d", "1,5"] {
            let error = with(&[("UB_TIMEOUT", text)]).unwrap_err();
            assert!(error.to_string().starts_with("UB_TIMEOUT is"), "{text}");
        }
    }

    #[test]
    fn skipmc_forbids_multicast_however_it_is_spelt() {
        let multicast = |skip| {
            let variables = [("TE_OVERLAP_MULTICAST", "1"), ("UB_SKIPMC", skip)];
            with(&variables).unwrap().multicast
        };
        assert!(!["1", "yes", "Y", "TRUE", "'on'"].into_iter().any(multicast));
        assert!(["", "0", "no", "False", "off"].into_iter().all(multicast));
    }

    #[test]
    fn the_check_takes_a_number_of_calls_or_a_switch() {
        let period = |text| with(&[("TE_OVERLAP_CHECK", text)]).map(|it| it.check.map(u64::from));
        for (texts, expected) in [
            (["", "0", "OFF", "false"], None),
            (["1", "on", "True", "'yes'"], Some(1)),
            (["1000", " 1000\r", "\"1000\"", "+1000"], Some(1000)),
        ] {
            assert_eq!(texts.map(|text| period(text).unwrap()), [expected; 4]);
        }
        for text in ["-1", "0.01", "1,000", "10%", "often"] {
            let error = period(text).unwrap_err().to_string();
            assert!(error.contains("a whole number"), "{error}");
        }
    }

    #[test]
    fn log_levels_go_by_pythons_names_too() {
        let level = |text| with(&[("TE_OVERLAP_LOG", text)]).unwrap().log;
        assert_eq!(level("WARNING"), LevelFilter::Warn);
        assert_eq!(level("error"), LevelFilter::Error);
        assert_eq!(level("0"), LevelFilter::Off);
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::with_cases(5000) })]

        #[test]
        fn any_value_is_taken_or_refused_by_name(
            name in "UB_TIMEOUT|UB_SKIPMC|NVTE_EXT_MARGIN_SM|TE_OVERLAP_(DEVICE|BACKEND|SHARING|LINK_GBPS|LOG|CHECK)",
            value in r"[-+ ]?[0-9]{0,22}\.?[0-9]{0,3}(e-?[0-9]{1,3})? ?(ms|s|m|h)?|\PC{0,8}",
        ) {
            if let Err(error) = with(&[(&name, &value)]) {
                prop_assert!(error.to_string().starts_with(&name));
            }
        }
    }
}
