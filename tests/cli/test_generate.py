import io
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from tests.support import randomized
from turbine_te.cli.tokenizer import Tokenizer
from turbine_te.errors import InputError

TEMPLATE = """{{ bos_token }}{% for message in messages %}
  {% if message.content == 'no' %}{{ raise_exception('it says no') }}{% endif %}
{% generation %}{{ message.role[0] }} {{ message.content | tojson }}{% endgeneration %}
{% endfor %}{% if add_generation_prompt %} >{% endif %}"""


@pytest.fixture(scope="module")
def exported(cli, tmp_path_factory):
    torch.manual_seed(0)
    folder, backend = tmp_path_factory.mktemp("llama"), tokenizers.SentencePieceBPETokenizer()
    words = ['the cat sat on the "mat" in a café > us']
    backend.train_from_iterator(words * 2, special_tokens=["<unk>", "<s>", "</s>"], show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend._tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=48, **sizes)
    model = randomized(transformers.LlamaForCausalLM(config))
    for each in (model, tokenizer):
        each.save_pretrained(folder / "source")
    assert re.search(
        r"^output\['logits'\] ", cli("export", folder / "source", "-o", folder / "m.vmfb").out, re.MULTILINE
    )
    return model, tokenizer, folder / "m.vmfb"


def continued(model, ids, count):
    return model.generate(torch.tensor([ids]), max_new_tokens=count, do_sample=False)[0].tolist()


def test_a_chat_is_answered_as_by_transformers(cli, exported):
    model, tokenizer, path = exported
    messages = [{"role": "system", "content": "sat"}, {"role": "user", "content": "a café"}]
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    assert Tokenizer.beside(path).encode_chat(messages) == ids
    answer = tokenizer.decode(continued(model, ids, 12)[len(ids) :], skip_special_tokens=True)
    assert len(answer) > 5
    assert cli("generate", path, "-n 12 'a café' --system sat").out == answer + "\n"
    cli("generate", path, "no", error="it says no")


def test_a_raw_prompt_is_continued_from_standard_input(cli, exported, monkeypatch):
    model, tokenizer, path = exported
    text = tokenizer.decode(continued(model, tokenizer("the cat").input_ids, 10), skip_special_tokens=True)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("the cat\r\n".encode("utf-8-sig"))))
    assert "the cat" + cli("generate", path, "--raw -n 10").out == text + "\n"


def test_a_full_cache_ends_the_text_unless_it_may_be_evicted(cli, exported):
    path = exported[2]
    assert "cache of 48 tokens is full" in cli("generate", path, "--raw", repr("cat " * 45)).err
    cli("generate", path, "--raw", repr("cat " * 60), error="the cache holds 48")
    assert not cli("generate", path, "--raw -n 5 --evict 2 8", repr("cat " * 60)).err


def test_a_lost_tokenizer_can_be_named(cli, exported):
    path = exported[2]
    shutil.copy(path, "alone.vmfb")
    cli("generate alone.vmfb cat", error="pass --tokenizer")
    named = cli("generate alone.vmfb cat -n 9 --tokenizer", path.with_name("source")).out
    assert named == cli("generate", path, "cat -n 9").out


def test_a_template_cannot_reach_python(exported):
    tokenizer = Tokenizer(exported[1].backend_tokenizer, "{{ raise_exception.__globals__['os'].getcwd() }}", {})
    with pytest.raises(InputError, match="unsafe"):
        tokenizer.encode_chat([])


def test_only_export_needs_torch_or_the_compiler(exported):
    np.save("ids.npy", [[3, 4]])
    script = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["torch", "transformers", "iree.compiler", "onnx", "sympy", "tqdm"]))
        sys.path.insert(0, sys.argv[2])
        from turbine_te.cli import main
        commands = ["run ids.npy -o y.npy", "generate cat -n 3", "bench --seconds 0", "inspect", "export -o m.vmfb"]
        print([main([name, sys.argv[1], *rest]) for name, *rest in map(str.split, commands)])
    """
    command = [sys.executable, "-c", script, exported[2], Path(__file__).parents[2]]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert done.stdout.endswith("[0, 0, 0, 0, 1]\n")
    assert done.stderr == "turbine-te: error: this needs the package torch\n"
    assert re.search(r"next token .* tokens/s", done.stdout)
    np.testing.assert_allclose(np.load("y.npy"), exported[0](torch.tensor([[3, 4]])).logits[:, -1], atol=1e-4)
