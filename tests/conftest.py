import os
from importlib.util import find_spec

import pytest
import torch
import transformers
from hypothesis import settings

from benchmarks.server import SMALL_MODEL
from endstop.models.checkpoint import Checkpoint
from endstop.models.tokenizers.loading import read_vocabulary
from tests.real import POOLING_MODELS, VISION_MODEL
from tests.tiny import save_checkpoint, tiny_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
transformers.logging.disable_progress_bar()
torch.set_num_threads(1)  # the other cores have other tests
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112  # at its default of 15, other tests would starve the replicas
# vLLM's own default, which spares each engine that a test starts from importing vLLM again. In a replica it spawns.
os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"

# These start Ray, and share a worker so that they take turns: a cluster that waits for a core still burns one.
_TAKING_TURNS = ("tests/deployments", "tests/cli/test_launch.py", "tests/graphs/test_two_nodes.py")
# Workers take whole groups in this order, so the longest must come first or one worker would end long after the rest.
_LONGEST_GROUPS = ["tests/cluster", _TAKING_TURNS[0], "tests/end_to_end", "tests/test_manual.py"]


@pytest.hookimpl(tryfirst=True)  # before xdist reads the groups
def pytest_collection_modifyitems(config, items):
    """Keeps the tests that share a server or an engine on one worker: a package's tests, or else a file's."""

    def group(item):
        path = item.path.relative_to(config.rootpath)
        if path.as_posix().startswith(_TAKING_TURNS):
            return _TAKING_TURNS[0]
        is_package = len(path.parts) > 2 and item.path.with_name("__init__.py").exists()
        return (path.parent if is_package else path).as_posix()

    for item in items:
        item.add_marker(pytest.mark.xdist_group(group(item)))
    items.sort(key=lambda item: [*_LONGEST_GROUPS, group(item)].index(group(item)))


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and os.environ.get("SLOW") != "1":
        pytest.skip("takes minutes: set SLOW=1")
    if item.get_closest_marker("triton") and not find_spec("triton"):
        pytest.skip("needs Triton")
    is_interpreted = item.get_closest_marker("triton") and os.environ.get("TRITON_INTERPRET") == "1"
    if item.get_closest_marker("gpu") and not (is_interpreted or torch.cuda.is_available()):
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("vllm") and not find_spec("vllm"):
        pytest.skip("needs vLLM: run `make test-vllm`")


@pytest.fixture(scope="session")
def shared_cache(tmp_path_factory):
    """A registry folder for the whole run, so that each model is read once. For tests that count no builds."""
    folder = tmp_path_factory.getbasetemp()
    return (folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder) / "cache"


@pytest.fixture(scope="session")
def small_folder():
    return Checkpoint(SMALL_MODEL).weights_folder()


@pytest.fixture(scope="session")
def real_folders():
    return {
        name: Checkpoint(model).weights_folder() for name, model in (POOLING_MODELS | {"vision": VISION_MODEL}).items()
    }


@pytest.fixture(scope="session")
def small_tokenizer(small_folder):
    return transformers.AutoTokenizer.from_pretrained(small_folder)


@pytest.fixture(scope="session")
def small_vocabulary(small_folder):
    return read_vocabulary(small_folder)


@pytest.fixture(scope="session")
def small_reference(small_folder):
    return transformers.AutoModelForCausalLM.from_pretrained(small_folder, dtype=torch.float32).eval()


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """A Llama with no chat template, a SentencePiece-style tokenizer, and more logits than tokens."""
    return save_checkpoint(tmp_path_factory.mktemp("tiny"), tiny_model("llama", vocab_size=600))


@pytest.fixture(scope="session")
def tiny_vocabulary(tiny_folder):
    return read_vocabulary(tiny_folder)
