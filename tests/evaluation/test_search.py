"""`tune`'s search, on engines whose speed-ups are given."""

import pytest

from dflash_jax.config.sampler import GREEDY, Sampler
from dflash_jax.evaluation.search import Search
from dflash_jax.formats.tuning import Measured, Options, Tuning

LOADS, HOT = (1, 8, 32), Sampler(1.0)


def searched(speedup, servers=9, samplers=(HOT, GREEDY), **changes):
    """`speedup(options, tokens, load, sampler)`, where `tokens` are those of any schedule."""
    given = {"numbers": [12, 8, 3], "is_sampled": HOT in samplers, "may_adapt": True} | changes
    search = Search(**{"printed": Options(tokens=12)} | given)
    while servers and (options := search.next_options(is_last=servers == 1)):
        servers, search.trials[options] = servers - 1, []
        for sampler in samplers:
            for load in LOADS:
                scheduled = (n for low, high, n in options.schedule if low <= load <= high)
                tokens = next(scheduled, options.tokens)
                if gain := speedup(options, tokens, load, sampler) if tokens else 0.99:
                    case = {"concurrency": load, "sampling": sampler, "prompts": 8}
                    rates = {"tokens_per_s": gain, "speedup": gain, "accept_length": 2}
                    search.trials[options].append(Measured(**case, **rates))
    return search, Tuning(card="h200", options=search.best, results=search.trials[search.best])


def by_load(options, tokens, load, sampler):
    return {12: {1: 1.5, 8: 0.87, 32: 0.7}, 3: {1: 1.3, 8: 1.15, 32: 0.9}}[tokens][load]


def test_a_schedule_takes_the_fastest_number_at_each_load_and_none_where_all_lose():
    _, tuning = searched(by_load)
    assert tuning.options.schedule == ((1, 2, 12), (3, 16, 3), (17, 65536, 0))
    assert tuning.options.tokens == 12 and tuning.verdict == "It is slower at none of these loads."


def test_the_last_server_that_the_time_allows_is_the_schedule():
    search, tuning = searched(by_load, servers=2)
    assert tuning.options.schedule == ((1, 2, 12), (3, 65536, 0)) and len(search.trials) == 2


def test_where_no_option_helps_it_says_at_which_load_not_to_serve():
    def only_hot(options, tokens, load, sampler):
        return by_load(options, tokens, load, sampler) if sampler == HOT else 1.2

    assert searched(only_hot, servers=1)[1].verdict == (
        "Do not serve this drafter for requests at temperature 1, 8 or 32 at once: it is slower "
        "there."
    )
    assert not searched(lambda *_: 0.9)[1].pays


@pytest.mark.parametrize("helps", [True, False])
def test_later_trials_build_on_the_better_way_to_draft(helps):
    def speedup(options, tokens, load, sampler):
        return 1.3 + 0.2 * (options.verifies_blocks == helps) + 0.1 * options.is_adaptive

    best = searched(speedup)[1].options
    assert (best.drafts == "sampled", best.verifies_blocks, best.is_adaptive) == (
        helps,
        helps,
        True,
    )


@pytest.mark.parametrize("faster", ["greedy", "sampled"])
def test_greedy_drafts_are_measured_where_the_estimate_favours_sampled_ones(faster):
    def speedup(options, tokens, load, sampler):
        return 1.3 + 0.2 * (options.drafts == faster) + 0.1 * options.is_adaptive

    search, tuning = searched(speedup, printed=Options(tokens=12, drafts="sampled"))
    assert Options(tokens=12) in search.trials
    assert tuning.options == Options(tokens=12, drafts=faster, is_adaptive=True)


def test_a_higher_mean_does_not_excuse_a_loss_to_the_printed_command():
    def speedup(options, tokens, load, sampler):
        return (1.1 if sampler == GREEDY else 2.0) if options.is_adaptive else 1.3

    assert searched(speedup)[1].options == Options(tokens=12)


def test_what_cannot_apply_is_not_tried_and_what_fails_is_passed_over():
    search, _ = searched(by_load, samplers=[GREEDY], may_adapt=False)
    assert not any(x.is_adaptive or x.drafts == "sampled" for x in search.trials)
    search, tuning = searched(lambda x, *_: None if x.verifies_blocks else 1.5 + x.is_adaptive)
    assert tuning.options == Options(tokens=12, is_adaptive=True) and [] in search.trials.values()
