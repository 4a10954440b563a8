"""It stops the folder's graph, so its name comes last."""

from tests.cli.stopping import check_a_signal_lets_streams_finish


def test_a_signal_lets_streams_finish_and_leaves_no_process_behind(server):
    check_a_signal_lets_streams_finish(server, "vision")
