//! Memory follows the load.

use crate::support::*;

/// The six receives of a new connection.
const NEW_WINDOW: u64 = 6 * 4160;

fn holdings(pairs: &[(Connection, Connection)]) -> impl Iterator<Item = u64> {
    let ends = pairs.iter().flat_map(|(one, other)| [one, other]);
    ends.map(|end| end.stats().pinned_bytes)
}

async fn burst(pairs: &[(Connection, Connection)], length: usize) {
    let grow = async {
        // The pool grows in the background.
        while holdings(pairs).any(|held| held < 2 * NEW_WINDOW) {
            for pair in pairs {
                transfer_both_ways(pair, &[length; 32]).await;
            }
        }
    };
    bounded(grow).await;
}

#[tokio::test]
async fn what_a_burst_took_is_given_back_even_under_a_heartbeat() {
    let endpoints = [endpoint(config()), endpoint(config())];
    let pairs = pairs(&endpoints[0], &endpoints[1], 4).await;
    let pools = || endpoints.each_ref().map(|own| own.stats().pinned_bytes);
    let new = pools();
    burst(&pairs[..3], 60_000).await;
    burst(&pairs[3..], 3000).await;

    let calm_down = async {
        while holdings(&pairs).any(|held| held > NEW_WINDOW)
            || (0..2).any(|end| pools()[end] > 3 * new[end])
        {
            transfer_both_ways(&pairs[0], &[10]).await;
            tokio::time::sleep(Duration::from_millis(250)).await;
        }
    };
    bounded(calm_down).await;
    burst(&pairs, 60_000).await;
}
