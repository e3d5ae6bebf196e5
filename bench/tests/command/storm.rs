//! `storm`.

use crate::support::{assert_positive, finish, report};

const SMALL: &str = "storm --pool-bytes 16MiB --concurrency 32";

fn weathers_every_fault(flags: &str) {
    for fault in ["none", "kill", "freeze"] {
        let report = report(&format!("{SMALL} --cycles 5 {flags} --fault {fault}"));
        assert_positive(&report, "aborted_in_flight release_p99_us release_max_us");
        for counter in ["leaked_blocks", "late_bytes", "wrong_successes"] {
            assert_eq!(report[counter], 0, "{report}");
        }
        assert_eq!(report["probe_ok"], true);
    }
}

#[test]
fn a_receiver_aborts_on_tcp() {
    weathers_every_fault("--side receiver --link tcp");
}

#[test]
fn a_sender_aborts_on_tcp() {
    weathers_every_fault("--side sender --link tcp");
}

#[test]
fn a_receiver_aborts_on_local() {
    weathers_every_fault("--side receiver --link local");
}

#[test]
fn each_counter_can_fail_on_either_side() {
    for side in ["sender", "receiver"] {
        for (sabotage, counter, cause) in [
            ("source", "wrong_successes", "succeeded wrongly"),
            ("canary", "late_bytes", "changed after their release"),
            ("lease", "leaked_blocks", "leaked"),
        ] {
            let storm = format!("{SMALL} --cycles 1 --side {side} --sabotage {sabotage} --json");
            assert_positive(&finish(&storm).failed_with(cause).json(), counter);
        }
    }
}

#[test]
fn a_pool_too_small_for_the_transfers_is_refused() {
    finish("storm --pool-bytes 1MiB").failed_with("--concurrency needs 300");
}
