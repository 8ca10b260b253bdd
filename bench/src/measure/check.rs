//! With real ranks, compares contenders' results on the same rank-distinct data: a single call's with
//! stock TE's, and a whole layer's with those of no overlap.

use std::fmt;

use crate::case::Dtype;
use crate::record::Figures;
use crate::stats::mean;
use crate::workers::{Contender, Reply};

/// The largest difference allowed, in units of the values' root mean square. TE rounds to 16 bits
/// after each addition, which stays well below this. A misplaced or missing chunk goes far above it.
const TOLERANCE: f64 = 0.15;

/// Neither contender may have made a call yet. Without stock TE there is no verdict.
pub fn against_stock(contenders: &mut [Contender], figures: &mut Figures) {
    let [ours, stock] = contenders else { return };
    let (Some(ours), Some(stock)) = (ours.ask("result"), stock.ask("result")) else {
        return;
    };
    let mut ranks = ours.iter().zip(&stock);
    let differing = ranks.position(|(ours, stock)| !agree(&ours.values, &stock.values));
    figures.agrees = Some(differing.is_none());
    figures.errors.extend(differing.map(|rank| {
        format!(
            "the results of te-overlap and stock TE differ on rank {rank}; \
             `te-overlap selftest` checks te-overlap's exactly"
        )
    }));
}

/// A value that is not finite arrives as `None`.
fn agree(ours: &[Option<f64>], stock: &[Option<f64>]) -> bool {
    let squares = stock.iter().flatten().map(|value| value * value);
    let limit = TOLERANCE * mean(squares).unwrap_or(0.0).sqrt();
    let close = |pair| matches!(pair, (&Some(a), &Some(b)) if f64::abs(a - b) < limit);
    !ours.is_empty() && ours.len() == stock.len() && ours.iter().zip(stock).all(close)
}

/// How far one block of a layer's result is from that of no overlap.
pub struct Difference {
    rank: usize,
    result: String,
    /// The norm of the difference over that of the block. Infinite if either is not a number.
    pub size: f64,
    limit: f64,
}

impl Difference {
    pub fn is_rounding(&self) -> bool {
        self.size <= self.limit
    }
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (result, rank) = (&self.result, self.rank);
        write!(
            f,
            "on rank {rank}, {result} differs from that of no overlap"
        )?;
        let [size, limit] = [self.size, self.limit].map(|it| 100.0 * it);
        match size.is_finite() {
            true => write!(f, " by {size:.0}%, where rounding explains {limit:.0}%"),
            false => write!(f, ", as one of the two is missing, zero or not finite"),
        }
    }
}

/// The most that rounding explains in a block of a layer's result.
///
/// Sums in another order move a bf16 layer's results by 1%. In FP8 that changes how later casts round:
/// if all of them round anew, the output moves by 15%, and the gradients, cast to E5M2, by 28%. A sum
/// that lacks one of eight ranks is 35% off, and a misplaced or stale piece 140%.
fn limit(dtype: Dtype, result: &str) -> f64 {
    match (dtype, result) {
        (Dtype::Fp8, "the output") => 0.2,
        (Dtype::Fp8, _) => 0.35,
        _ => 0.05,
    }
}

/// The greatest difference beyond rounding in any rank's results, or else the greatest of all.
pub fn worst_difference(ranks: &[Reply], plain: &[Reply], dtype: Dtype) -> Option<Difference> {
    let mut all = Vec::new();
    for (rank, (own, plain)) in ranks.iter().zip(plain).enumerate() {
        all.extend(plain.sketches.iter().map(|(result, expected)| {
            let blocks = own.sketches.get(result);
            let size = blocks.and_then(|blocks| distance(blocks, expected));
            Difference {
                rank,
                result: result.clone(),
                size: size.unwrap_or(f64::INFINITY),
                limit: limit(dtype, result),
            }
        }));
    }
    all.into_iter().max_by(|a, b| {
        let by_verdict = b.is_rounding().cmp(&a.is_rounding());
        by_verdict.then(a.size.total_cmp(&b.size))
    })
}

/// The greatest relative distance between two sketches' blocks, if both hold numbers. A block that is
/// smaller than the mean counts as the mean, since its rounding may come from larger terms.
fn distance(blocks: &[Vec<Option<f64>>], expected: &[Vec<Option<f64>>]) -> Option<f64> {
    let squares = |(block, expected): (&Vec<Option<f64>>, &Vec<Option<f64>>)| {
        let mut pairs = (block.len() == expected.len()).then(|| block.iter().zip(expected))?;
        pairs.try_fold((0.0, 0.0), |(error, norm), (&value, &expected)| {
            Some((
                error + (value? - expected?).powi(2),
                norm + expected?.powi(2),
            ))
        })
    };
    let pairs = (blocks.len() == expected.len()).then(|| blocks.iter().zip(expected))?;
    let squares: Vec<(f64, f64)> = pairs.map(squares).collect::<Option<_>>()?;
    let usual = mean(squares.iter().map(|it| it.1)).filter(|&usual| usual > 0.0)?;
    let relative = |&(error, norm): &(f64, f64)| (error / norm.max(usual)).sqrt();
    squares.iter().map(relative).reduce(f64::max)
}

#[cfg(test)]
mod tests {
    use super::{agree, distance};

    #[test]
    fn a_layers_worst_block_counts_and_a_small_one_is_measured_by_the_mean() {
        let blocks = |values: [f64; 3]| values.map(|value| vec![Some(value)]);
        let expected = blocks([0.0, 3.0, -3.0]);
        assert_eq!(distance(&expected, &expected), Some(0.0));
        assert_eq!(distance(&blocks([0.0, 3.0, 0.0]), &expected), Some(1.0));
        let small = distance(&blocks([0.06, 3.0, -3.0]), &expected).unwrap();
        assert!((small - 0.06 / 6_f64.sqrt()).abs() < 1e-12);
    }

    #[test]
    fn sketches_that_show_nothing_have_no_distance() {
        let one = |value| [vec![value]];
        assert_eq!(distance(&[], &[]), None);
        assert_eq!(distance(&[], &one(Some(1.0))), None);
        assert_eq!(distance(&[vec![]], &one(Some(1.0))), None);
        assert_eq!(distance(&one(None), &one(Some(1.0))), None);
        assert_eq!(distance(&one(Some(1.0)), &one(None)), None);
        assert_eq!(distance(&one(Some(0.0)), &one(Some(0.0))), None);
    }

    #[test]
    fn only_rounding_may_differ() {
        let stock = [Some(100.0), Some(-80.0)];
        assert!(agree(&[Some(101.0), Some(-80.5)], &stock));
        assert!(!agree(&[Some(-80.0), Some(100.0)], &stock));
        assert!(!agree(&[Some(100.0), None], &stock));
        assert!(!agree(&[Some(100.0)], &stock));
    }

    #[test]
    fn results_that_show_nothing_do_not_agree() {
        assert!(!agree(&[], &[]));
        assert!(!agree(&[None], &[None]));
        assert!(!agree(&[Some(0.0)], &[Some(0.0)]));
    }
}
