//! Turns the options into rows.

use crate::args::Args;
use crate::case::Case;
use crate::error::Error;
use crate::layers::{Layer, Set, Shard};

/// The rows that the options ask for, suite by suite, each once. `ranks` stands for `--ranks`.
pub fn cases(args: &Args, ranks: &[u32]) -> Result<Vec<Case>, Error> {
    fn or_own<T: Copy>(asked: &[T], own: T) -> Vec<T> {
        if asked.is_empty() {
            vec![own]
        } else {
            asked.to_vec()
        }
    }

    let own = args.layer.iter().map(|layer| (None, layer.clone()));
    let mut layers: Vec<(Option<Set>, Layer)> = own.collect();
    for &set in args.set.iter().filter(|_| args.layer.is_empty()) {
        let named = (set != Set::Standard).then_some(set);
        layers.extend(set.layers().into_iter().map(|layer| (named, layer)));
    }
    layers.retain(|(_, layer)| args.wants(&layer.name));

    let mut cases = Vec::new();
    for (&suite, (set, layer)) in pairs(&args.suite, &layers) {
        let (ranks, tokens) = (
            or_own(ranks, layer.ranks),
            or_own(&args.tokens, layer.tokens),
        );
        let (dtypes, ops) = (or_own(&args.dtype, layer.dtype), layer.ops(suite));
        for (&ranks, &tokens) in pairs(&ranks, &tokens) {
            for (&dtype, &op) in pairs(&dtypes, &ops) {
                let Shard { m, k } = layer.shard(ranks, tokens, dtype)?;
                let case = Case {
                    suite,
                    set: *set,
                    name: layer.name.clone(),
                    op,
                    layout: layer.layout,
                    ranks,
                    dtype,
                    tokens,
                    m,
                    k,
                };
                if !cases.contains(&case) {
                    cases.push(case);
                }
            }
        }
    }
    if cases.is_empty() {
        return Err(Error::Options(
            "no layer matches: pipeline takes RS layers and bulk AG layers, and --only matches \
             names such as `70B fc1`"
                .to_owned(),
        ));
    }
    Ok(cases)
}

/// Every pair of one from each list.
pub fn pairs<'a, A, B>(a: &'a [A], b: &'a [B]) -> impl Iterator<Item = (&'a A, &'a B)> {
    a.iter().flat_map(move |a| b.iter().map(move |b| (a, b)))
}
