"""`fastq4 chat`."""

import io
import sys

import pytest

from fastq4 import llm
from fastq4._cli import main
from fastq4.llm._text import limits as _limits
from support.tiny_models import tiny
from support.vocabularies import chat, write_folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tiny("llama").write_folder(tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="module")
def tokenizer(folder):
    return llm.load_tokenizer(folder)


@pytest.fixture
def talk(folder, tokenizer, capsys, monkeypatch):
    def run(typed, *flags, status=0):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(typed), newline="\n"))
        assert main(["chat", str(folder), *map(str, flags)]) == status
        return capsys.readouterr()

    # One pair of child processes serves all the tests.
    monkeypatch.setattr(llm, "load_tokenizer", lambda _: tokenizer)
    monkeypatch.setattr(tokenizer, "close", lambda: None)
    return run


@pytest.fixture
def asked(monkeypatch):
    """The conversations that the model gets. It echoes each message, and "^C" stands for Ctrl-C."""
    conversations = []

    def echo(model, messages, **options):
        model.tokenizer.encode_chat(messages, context=model.context)
        conversations.append(messages)
        text, ctrl_c, _ = messages[-1]["content"].partition("^C")
        yield from text.upper()
        if ctrl_c:
            raise KeyboardInterrupt

    monkeypatch.setattr(llm.Model, "chat", echo)
    return conversations


def test_the_replies_are_the_models(talk, folder, tokenizer):
    model = llm.load(folder, format="q4_0", precision="fastest", tokenizer=tokenizer)
    options = {"temperature": 2, "top_k": 9, "min_p": 0.1, "repetition_penalty": 1.2, "seed": 1}
    first = "".join(model.chat(chat("Hi", system="Be"), 9, **options))
    second = "".join(model.chat(chat("Hi", first, "Why?", system="Be"), 9, **options))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    assert talk(b"Hi\nWhy?", "-n", 9, "--system=Be", *flags).out == f"{first}\n{second}\n"
    stopped = talk(b"Hi\n", "-n", 9, "--system=Be", f"--stop={first[2:]}", *flags).out
    assert stopped == first[:2] + "\n"


def test_variables_for_the_template(talk, folder, tokenizer):
    model = llm.load(folder, format="q4_0", precision="fastest", tokenizer=tokenizer)
    usual, changed = (
        "".join(model.chat(chat("Hi"), 9, chat_template_kwargs=variables))
        for variables in ({}, {"eos_token": "!"})
    )
    flags = "-n", 9, '--chat-template-kwargs={"eos_token": "!"}'
    assert talk(b"Hi", *flags).out == f"{changed}\n" != f"{usual}\n"


def test_ctrl_c_ends_the_reply_but_not_the_conversation(talk, asked):
    assert talk(b"ab^Ccd\n^Cef\ngh\n").out == "AB\n\nGH\n"
    assert asked[-1] == chat("ab^Ccd", "AB", "gh")  # a message that got no reply is forgotten


def test_ctrl_c_quits_if_the_messages_come_from_a_file(talk, asked, folder, tmp_path, monkeypatch):
    (tmp_path / "messages").write_text("a^C\nb\n")
    with (tmp_path / "messages").open() as file:
        monkeypatch.setattr(sys, "stdin", file)
        assert main(["chat", str(folder)]) == 130 and len(asked) == 1


def test_commands_and_messages_of_several_lines(talk, asked):
    talk(b'\xef\xbb\xbfa\r\n\n"""\n  b\n\n/exit\n"""\n/clear\n"""c"""\n/exit\nd\n', "--system=Be")
    assert "/clear starts" in talk(b"/help").err
    assert asked[1:] == [chat("a", "A", "  b\n\n/exit", system="Be"), chat("c", system="Be")]


def test_a_bad_message_loses_nothing(talk, asked):
    printed = talk(b"a\n\xff\n" + b"z" * 99 + b"\nb\n", "--context", 99, status=1)
    assert "not valid UTF-8" in printed.err and "raise it with --context" in printed.err
    assert asked == [chat("a"), chat("a", "A", "b")]


def test_a_long_conversation_forgets_its_oldest_turns(talk, asked):
    printed = talk("\n".join("abcdefghij").encode(), "--context", 120, "--system=Be")
    assert "forgets the" in printed.err and printed.out.split() == list("ABCDEFGHIJ")
    assert asked[-1][0]["content"] == "Be" and asked[-1][1]["role"] == "user"
    assert asked[-1][-3:] == chat("i", "I", "j") and len(asked[-1]) < 10


def test_in_a_terminal(talk, asked, monkeypatch):
    def type_in(*lines):
        typed = iter(lines)

        def read(prompt):
            if isinstance(line := next(typed), str):
                return line
            raise line

        monkeypatch.setattr("builtins.input", read)

    monkeypatch.setattr("fastq4._cli.chat._is_terminal", lambda: True)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    type_in(KeyboardInterrupt, "a\x1b", KeyboardInterrupt, "b", EOFError)
    assert talk(b"").out == "A\\x1b\nB\n\n" and asked[-1] == chat("a\x1b", "A\x1b", "b")
    type_in(KeyboardInterrupt, KeyboardInterrupt)
    assert "Ctrl-C again" in talk(b"", status=130).err


def test_input_without_end(talk, monkeypatch):
    monkeypatch.setattr(_limits, "TEXT_CHARACTERS", 1000)
    for typed in (bytes(10**6), b'"""' + b"\n" * 10**6):
        assert "limit of 1000 characters" in talk(typed, status=1).err
        assert sys.stdin.buffer.tell() < 10**5


def test_a_model_without_a_template(talk, tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "_template", None)
    assert talk(b"Hi\n", status=1).err.startswith("this model has no chat template")
