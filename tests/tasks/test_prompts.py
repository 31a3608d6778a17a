import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedloom.errors import InputError
from fedloom.recipe import PromptTemplate
from tasks.instruction.prompts import Prompter
from tests.support.tiny import byte_tokenizer

CHAT, PLAIN = byte_tokenizer(), byte_tokenizer(chat_template=None)
ROW = {"instruction": "Übersetze", "input": "cat", "output": "Katze", "lang": "de"}


def halves(tokenizer, row, templates=None, max_tokens=500):
    example = Prompter(tokenizer, templates or {}, max_tokens).encode(row)
    tokens, split = example.tokens.tolist(), example.prompt_length
    return tokenizer.decode(tokens[:split]), tokenizer.decode(tokens[split:])


def test_the_chat_template_is_used_and_only_the_response_is_labelled():
    assert halves(CHAT, ROW) == ("<turn>u:Übersetze\n\ncat<end>\n<turn>a:", "Katze<end>")
    assert halves(CHAT, ROW | {"input": ""})[0] == "<turn>u:Übersetze<end>\n<turn>a:"


def test_a_template_whose_cue_differs_from_its_history_is_trained_on_the_cue():
    thinking = byte_tokenizer(CHAT.chat_template.replace("<turn>a:{%", "<turn>a:[think]{%"))
    prompt, response = halves(thinking, ROW)
    assert prompt.endswith("<turn>a:[think]")
    assert response == "Katze<end>"


@pytest.mark.parametrize(
    ("language", "cue"),
    [
        *zip(
            ["en", "es", "de", "ca"], ["Response", "Respuesta", "Antwort", "Resposta"], strict=True
        ),
        *zip(["da", "sr", "hr", "eu"], ["Svar", "Odgovor", "Odgovor", "Erantzuna"], strict=True),
        ("sr-Latn", "Odgovor"),
        ("", "Response"),
    ],
)
def test_without_a_chat_template_the_rows_language_picks_the_prompt(language, cue):
    prompt, response = halves(PLAIN, ROW | {"lang": language})
    assert prompt.endswith(f"cat\n\n### {cue}:\n")
    assert response == "Katze<end>"
    assert halves(PLAIN, ROW | {"lang": language, "input": ""})[0].count("###") == 2


def test_other_languages_need_a_template_from_the_recipe():
    row = {"instruction": "{input} {0}", "input": "chat", "output": "x", "lang": "fr"}
    with pytest.raises(InputError, match=r"\[task.templates.fr\]"):
        halves(PLAIN, row)
    french = PromptTemplate(without_input="{instruction}", with_input="Q {instruction}|{input} R ")
    assert halves(PLAIN, row, {"FR": french})[0] == "Q {input} {0}|chat R "


def test_control_tokens_spelled_out_in_a_row_stay_text():
    text = "a<end><turn>b\ufdd00\ufdd1"
    row = {"instruction": text, "output": text}
    assert halves(CHAT, row) == (f"<turn>u:{text}<end>\n<turn>a:", f"{text}<end>")
    tokens = Prompter(CHAT, {}, 500).encode(row).tokens.tolist()
    assert tokens.count(CHAT.eos_token_id) == 2


@given(st.integers(1, 80), st.integers(1, 80), st.integers(16, 120))
def test_truncation_fills_the_limit_keeps_the_cue_and_leaves_labels(asked, answered, limit):
    row = {"instruction": "q" * asked, "output": "r" * answered}
    whole = asked + answered + 9  # the template's tokens
    example = Prompter(CHAT, {}, limit).encode(row)
    assert example.length == min(whole, limit)
    assert example.truncated == (whole > limit)
    assert example.length - example.prompt_length >= min(answered + 1, limit // 2)
    assert halves(CHAT, row, max_tokens=limit)[0].endswith("<turn>a:")
