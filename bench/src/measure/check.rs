//! With real ranks, compares te-overlap's result with stock TE's on the same rank-distinct data.

use crate::record::Figures;
use crate::stats::mean;
use crate::workers::Contender;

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

#[cfg(test)]
mod tests {
    use super::agree;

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
