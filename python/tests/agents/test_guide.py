from support import follow_guide


def test_evaluations(prepared_data_directory, harness_env, tmp_path):
    shown = follow_guide("evaluations", harness_env() | prepared_data_directory, tmp_path)
    assert shown.count("reward.txt:1") == 4
    assert "accuracy 1.000" in " ".join(shown.split())
