//! The settings in force, as their variables would spell them.

use std::collections::BTreeMap;
use std::fmt::Debug;

use te_overlap::{Settings, SharingChoice};

fn word(value: impl Debug) -> String {
    format!("{value:?}").to_lowercase()
}

pub fn in_force(settings: &Settings) -> BTreeMap<&'static str, String> {
    let sharing = match settings.sharing {
        SharingChoice::Prefer(first) => first.to_string(),
        other => word(other),
    };
    let connections = std::env::var("CUDA_DEVICE_MAX_CONNECTIONS");
    BTreeMap::from([
        (
            "CUDA_DEVICE_MAX_CONNECTIONS",
            connections.unwrap_or("8".into()),
        ),
        ("NVTE_EXT_MARGIN_SM", settings.margin_sms.to_string()),
        ("TE_OVERLAP_ALL_GATHER", word(settings.all_gather)),
        ("TE_OVERLAP_BACKEND", word(settings.backend)),
        (
            "TE_OVERLAP_COST_MODEL",
            settings
                .cost_model
                .map_or("by GPU".into(), |fit| fit.to_string()),
        ),
        (
            "TE_OVERLAP_CUTS",
            ["auto", "finest"][usize::from(settings.finest_cuts)].into(),
        ),
        (
            "TE_OVERLAP_DEVICE",
            settings.device.map_or("auto".into(), word),
        ),
        ("TE_OVERLAP_FIRST_CONTACT", word(settings.first_contact)),
        ("TE_OVERLAP_GEMM", word(settings.gemm)),
        (
            "TE_OVERLAP_LINK_GBPS",
            settings.link_gbps.map_or("by the topology".into(), word),
        ),
        ("TE_OVERLAP_LOG", word(settings.log)),
        (
            "TE_OVERLAP_MULTICAST",
            u8::from(settings.multicast).to_string(),
        ),
        ("TE_OVERLAP_ON_FAILURE", word(settings.on_failure)),
        ("TE_OVERLAP_SHARING", sharing),
        (
            "UB_TIMEOUT",
            settings
                .timeout
                .map_or("0".into(), |it| format!("{}s", it.as_secs_f64())),
        ),
    ])
}
