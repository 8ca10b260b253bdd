//! The result for a whole transformer layer. Times are those of one step, forward and backward.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::Conditions;
use crate::case::Dtype;
use crate::stats::ratio;
use crate::te_options::TeOptions;

#[derive(Debug, Clone, Serialize, Deserialize)]
#[serde(tag = "suite", rename = "layer")]
pub struct WholeLayer {
    pub name: String,
    pub ranks: u32,
    pub dtype: Dtype,
    pub tokens: u32,
    #[serde(flatten)]
    pub conditions: Conditions,
    /// With collectives that take no time.
    pub floor_us: Option<f64>,
    pub no_overlap_us: Option<f64>,
    pub te_us: Option<f64>,
    /// The fastest of `te_settings`.
    pub te_best_us: Option<f64>,
    pub te_best_options: Option<BTreeMap<String, TeOptions>>,
    pub ours_us: Option<f64>,
    /// The CPU times of a turn's first step, which is slower than the rest.
    pub te_cpu_us: Option<f64>,
    pub ours_cpu_us: Option<f64>,
    pub samples: usize,
    pub te_settings: Vec<Setting>,
    pub errors: Vec<String>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SettingName {
    Default,
    /// NeMo's, for Llama-3 70B on H100s.
    Recipe,
    /// The fastest for each call alone.
    Searched,
}

/// Stock TE with options for each of a layer's calls.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Setting {
    pub name: SettingName,
    pub measured_us: Option<f64>,
    /// How much longer its pipeline and bulk calls would take, at the least, if the link paced them.
    pub unpaced_us: f64,
    /// `ub_cfgs`.
    pub options: BTreeMap<String, TeOptions>,
}

/// A figure of TE's, of whose transfers the model paces only some.
#[derive(Debug, Clone, Copy)]
pub struct Bracket {
    pub measured: f64,
    /// With no call faster than the link allows.
    pub paced: f64,
}

impl SettingName {
    pub const ALL: [Self; 3] = [Self::Default, Self::Recipe, Self::Searched];
}

impl Setting {
    pub fn new(name: SettingName) -> Self {
        Self {
            name,
            measured_us: None,
            unpaced_us: 0.0,
            options: BTreeMap::new(),
        }
    }

    /// There is none if any has no time, as that one might have been it.
    pub fn fastest(settings: &[Self]) -> Option<&Self> {
        let mut fastest = settings.first()?;
        for setting in settings {
            if setting.measured_us? < fastest.measured_us? {
                fastest = setting;
            }
        }
        Some(fastest)
    }

    fn bracket(&self) -> Option<Bracket> {
        self.measured_us.map(|measured| Bracket {
            measured,
            paced: measured + self.unpaced_us,
        })
    }
}

impl Bracket {
    pub fn over(self, below: Option<f64>) -> Option<Self> {
        Some(Self {
            measured: ratio(Some(self.measured), below)?,
            paced: ratio(Some(self.paced), below)?,
        })
    }
}

impl WholeLayer {
    pub fn default_te(&self) -> Option<Bracket> {
        let mut settings = self.te_settings.iter();
        settings
            .find(|setting| setting.name == SettingName::Default)?
            .bracket()
    }

    /// Each end is that of the setting which is fastest there.
    pub fn tuned_te(&self) -> Option<Bracket> {
        let brackets = self.te_settings.iter().filter_map(Setting::bracket);
        Some(Bracket {
            measured: self.te_best_us?,
            paced: brackets.map(|bracket| bracket.paced).reduce(f64::min)?,
        })
    }
}

impl fmt::Display for WholeLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, ranks, dtype, tokens) = (&self.name, self.ranks, self.dtype, self.tokens);
        write!(f, "{name}, P={ranks}, {dtype}, {tokens} tokens")
    }
}
