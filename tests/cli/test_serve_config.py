import pytest

from endstop.protocol.errors import ConfigError
from endstop_cli.serve_config import ServeConfig

APPLICATION = """
applications:
  - import_path: graphs.server:build
    args:
      models:
        - id: org/model
          engine_args: {fused: false}
"""


@pytest.fixture
def read(tmp_path):
    def read(text):
        (tmp_path / "config.yaml").write_text(text)
        return ServeConfig.read(tmp_path / "config.yaml")

    return read


def test_dotted_settings_merge_with_the_file(read):
    config = read(APPLICATION)
    settings = ["engine_args.max_num_seqs=8", "autoscaling={min_replicas: 3}", "autoscaling.max_replicas=4"]
    config.override([], None, None, None, settings)
    (model,) = config.localise().models
    assert (model.engine_args.fused, model.engine_args.max_num_seqs) == (False, 8)
    assert (model.autoscaling.min_replicas, model.autoscaling.max_replicas) == (3, 4)


def test_a_repeated_key_is_named_with_its_line(read):
    with pytest.raises(ConfigError, match="id is given a second time on line 8"):
        read(APPLICATION + "          id: other/model\n")


def test_empty_http_options_mean_the_defaults(read):
    assert read(APPLICATION + "http_options:\n").address == ("127.0.0.1", 8000)


def test_an_override_for_no_deployment_lists_the_real_ones(read):
    config = read(APPLICATION + "    deployments: [{name: post}]\n")
    with pytest.raises(ConfigError, match=r"for post, but .* registry, model-org-model"):
        config.check_ray_keys(config.localise())


def test_a_runtime_env_that_ray_would_raise_on_is_refused_first(read):
    config = read(APPLICATION + "    runtime_env: {env_vars: {X: 1}}\n")
    with pytest.raises(ConfigError, match="the application's runtime_env"):
        config.check_ray_keys(config.localise())


def test_a_template_file_is_part_of_the_config(read, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    (model,) = read(APPLICATION + f"          chat_template: {tmp_path}/chat.jinja\n").localise().models
    assert model.chat_template == "{{ messages }}"
