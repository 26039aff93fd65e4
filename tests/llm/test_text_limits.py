"""Templates, tokenizers and prompts that are past a limit, and the process that runs them."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tokenizers

from fastq4.llm import load_tokenizer
from fastq4.llm._text import limits as _limits
from fastq4.llm._text.chat import ChatTemplate
from fastq4.llm._text.sandbox import Sandbox
from support.systems import ON_WINE, except_on_windows, needs_fork
from support.vocabularies import TEXT, byte_level, chat, trained, write_folder, write_gguf

limits_memory = pytest.mark.skipif(
    sys.platform == "darwin" or ON_WINE, reason="macOS and Wine do not limit memory"
)
LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"


@pytest.mark.parametrize("source", [LOOP, "{{ 9 ** (messages | length * 10**8) > 0 }}"])
def test_a_template_that_never_ends(source, monkeypatch):
    template = ChatTemplate(f"{{% if messages[1] %}}{source}{{% endif %}}ok", {}, llama_cpp=False)
    assert template.render(chat("a")) == ["ok"]
    with monkeypatch.context() as patch, pytest.raises(ValueError, match=r"limit of 0\.14 s"):
        patch.setattr(_limits, "TEMPLATE_SECONDS", 0.1)
        template.render(chat("a", "b"))
    assert template.render(chat("a")) == ["ok"]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{% for a in range(99999) %}{{ 'ab ' * 99999 }}{% endfor %}", "limit of 8388608 char"),
        ("x" * (_limits.TEMPLATE_BYTES + 1), "limit of 1048576 bytes"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        ("{{ raise_exception('x' * 10**6) }}", ": x{500}$"),
        pytest.param("{{ 'a'.center(10**9) | length }}", "limit of 512 MiB", marks=limits_memory),
    ],
    ids=["output", "source", "recursion", "message", "memory"],
)
def test_a_template_that_is_too_large(source, message):
    with pytest.raises(ValueError, match=f"the chat template failed.*{message}"):
        ChatTemplate(source, {}, llama_cpp=False).render(chat("a"))


def changed(folder, **parts):
    tokenizer = tokenizers.Tokenizer.from_str(trained().to_str())
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    return load_tokenizer(write_folder(folder, tokenizer=tokenizer))


def test_a_regular_expression_that_backtracks(tmp_path, monkeypatch):
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(r"(a|aa)+\1[bc]"), "isolated")
    tokenizer = changed(tmp_path, pre_tokenizer=split)
    monkeypatch.setattr(_limits, "TOKENIZER_SECONDS", 0.1)
    with pytest.raises(ValueError, match=r"tokenizer\.json: the tokenizer failed: .*CPU time"):
        tokenizer.encode(("a" * 24 + " ") * 200 + "b")


@limits_memory
def test_a_normalizer_that_multiplies_the_text(tmp_path, monkeypatch):
    monkeypatch.setattr(_limits, "TOKENIZER_MEMORY", 64 << 20)
    steps = tokenizers.normalizers
    tokenizer = changed(tmp_path, normalizer=steps.Sequence([steps.Replace("a", "a" * 999)] * 4))
    with pytest.raises(ValueError, match=r"the tokenizer failed: .*limit of"):
        tokenizer.encode("a")


def test_a_tokenizer_that_is_too_large(tmp_path, monkeypatch):
    monkeypatch.setattr(_limits, "TOKENIZER_BYTES", 500)
    for path in (write_folder(tmp_path), write_gguf(tmp_path, byte_level())):
        with pytest.raises(ValueError, match=r"limit (is|of) 500"):
            load_tokenizer(path)


def test_a_long_prompt_is_refused_from_its_start(tmp_path, monkeypatch):
    tokenizer, sizes, call = load_tokenizer(write_folder(tmp_path)), [], Sandbox.call

    def spy(self, method, *arguments, seconds):
        sizes.append(len(arguments[0][0]) if method == "encode" else 0)
        return call(self, method, *arguments, seconds=seconds)

    monkeypatch.setattr(Sandbox, "call", spy)
    for encode, prompt in (
        (tokenizer.encode, TEXT * 9999),
        (tokenizer.encode_chat, chat(TEXT * 9999)),
    ):
        with pytest.raises(ValueError, match="for a context of 4096"):
            encode(prompt, context=4096)
    assert max(sizes) == 65536
    assert len(tokenizer.encode("</s>" * 20000, context=20001)) == 20000
    with pytest.raises(ValueError, match="the prompt has 3 tokens, too many for a context of 3"):
        tokenizer.encode("</s>" * 3, context=3)


@except_on_windows("on Windows, Ctrl-C waits for the child's reply or its time limit")
def test_ctrl_c_stops_the_child(tmp_path):
    template = ChatTemplate(f"{{% if messages[1] %}}{LOOP}{{% endif %}}ok", {}, llama_cpp=False)
    template.render(chat("a"))
    child = template._sandbox._child
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.05)
            template.render(chat("a", "b"))
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert child.returncode == -signal.SIGKILL and template.render(chat("a")) == ["ok"]


def test_threads_each_get_their_own_answers(tmp_path):
    tokenizer = load_tokenizer(write_folder(tmp_path))
    with ThreadPoolExecutor(4) as pool:
        results = pool.map(tokenizer.encode, ["<s>" * count for count in range(40)])
        assert list(map(len, results)) == list(range(40))


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_gets_its_own_child(tmp_path):
    tokenizer = load_tokenizer(write_folder(tmp_path))
    child = tokenizer._sandbox._child
    if (pid := os.fork()) == 0:
        try:
            os._exit(tokenizer.encode("</s>")[0])
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 2
    assert tokenizer.encode("<s>") == [1] and tokenizer._sandbox._child is child


def test_freeing_a_tokenizer_ends_its_child_and_cannot_swallow_ctrl_c(tmp_path):
    tokenizer, events = load_tokenizer(write_folder(tmp_path)), []
    child = tokenizer._sandbox._child
    sys.setprofile(lambda frame, event, _: events.append(event))
    del tokenizer
    sys.setprofile(None)
    assert "call" not in events  # an exception in Python code that ran here would be discarded
    assert child.wait(60) == 0
    load_tokenizer(tmp_path)
    assert child.stdout.closed
