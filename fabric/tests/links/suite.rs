//! The promises of `Link` and `DrivenLink`, as tests of a function that makes a connected pair.
//!
//! ```ignore
//! fn pair(geometry: Geometry, settings: Settings) -> Ends {
//!     suite::connect(suite::over_tcp, Ipv4Addr::LOCALHOST.into(), geometry, settings)
//! }
//! suite::conformance!(pair, [], basics wrap remote keys);
//! ```
//!
//! The brackets hold attributes for every test, such as `#[ignore = "needs ..."]`.

pub mod ending;
pub mod frames;
#[allow(dead_code, reason = "only verbs links are one-sided, and they are a feature")]
pub mod one_sided;
mod pair;
pub mod remote_keys;
pub mod waiting;
pub mod warm;
pub mod withdrawal;

pub use pair::*;

/// Instantiates groups of tests. `basics` is for every link, and the others for those that offer
/// what they name.
macro_rules! conformance {
    ($pair:path, $attributes:tt, $($group:ident)+) => {
        $($crate::suite::conformance!(@$group $pair, $attributes);)+
    };
    (@basics $pair:path, $attributes:tt) => {
        $crate::suite::conformance!(@tests $pair, $attributes, frames:
            every_size_arrives_in_order_by_every_route
            a_small_payload_is_copied_at_once
            peek_repeats_until_release
            every_credit_is_used_while_the_peer_only_polls
            both_directions_stream_at_once
            a_loan_ends_at_its_release
            stats_count_payload_bytes);
        $crate::suite::conformance!(@tests $pair, $attributes, waiting:
            a_frame_wakes_a_sleeper
            a_credit_wakes_a_sleeper
            a_finished_loan_wakes_a_sleeper
            a_close_wakes_a_sleeper
            no_wake_up_is_lost_between_threads
            a_link_outlives_the_thread_that_used_it);
        $crate::suite::conformance!(@tests $pair, $attributes, ending:
            frames_sent_before_a_close_come_before_the_error
            a_closed_peer_fails_a_sender
            a_quiesce_ends_the_link_at_both_ends
            a_source_reused_after_a_quiesce_is_never_taken_for_data);
        $crate::suite::conformance!(@tests $pair, $attributes, warm:
            a_warm_link_does_not_allocate
            a_sweep_lets_go_of_a_retired_region);
    };
    (@wrap $pair:path, $attributes:tt) => {
        $crate::suite::conformance!(@tests $pair, $attributes, frames: sixteen_bit_counters_wrap);
    };
    (@remote_keys $pair:path, $attributes:tt) => {
        $crate::suite::conformance!(@tests $pair, $attributes, remote_keys:
            a_put_lands_in_its_window_in_order_with_other_frames
            many_remote_keys_are_open_at_once
            a_put_out_of_range_writes_nothing
            a_put_by_a_forged_remote_key_writes_nothing
            nothing_is_written_once_a_quiesce_holds
            warm_remote_keys_do_not_allocate);
    };
    (@revocation $pair:path, $attributes:tt) => {
        $crate::suite::conformance!(@tests $pair, $attributes, remote_keys:
            a_put_by_a_revoked_remote_key_writes_nothing
            a_put_by_a_read_remote_key_writes_nothing);
    };
    (@withdrawal $pair:path, $attributes:tt) => {
        $crate::suite::conformance!(@tests $pair, $attributes, withdrawal:
            a_withdrawn_source_is_never_taken_for_data
            withdrawing_a_finished_frame_spares_the_one_in_its_place
            a_put_by_a_retracted_remote_key_writes_nothing
            a_window_retracted_amid_puts_is_left_alone);
    };
    (@mapping $pair:path, $attributes:tt) => {
        $crate::suite::conformance!(@tests $pair, $attributes, remote_keys:
            a_mapped_window_is_written_in_place);
    };
    (@one_sided $pair:path, $attributes:tt) => {
        $crate::suite::conformance!(@tests $pair, $attributes, one_sided:
            reads_and_writes_need_no_help_from_the_peer
            one_sided_calls_out_of_range_fail);
    };
    (@tests $pair:path, $attributes:tt, $module:ident: $($test:ident)+) => {
        $($crate::suite::conformance!(@test $pair, $attributes, $module $test);)+
    };
    (@test $pair:path, [$(#[$attribute:meta])*], $module:ident $test:ident) => {
        #[test]
        $(#[$attribute])*
        fn $test() {
            $crate::suite::$module::$test($pair);
        }
    };
}

pub(crate) use conformance;
