import pytest


@pytest.mark.slow
def test_a_command_may_outlast_the_http_limit(long_commands):
    assert (long_commands.stdout.read(), long_commands.wait()) == ("done\n" * 5, 0)
