import bert_score
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from transformers import BertConfig, BertModel, BertTokenizer

from fedloom.errors import InputError
from tasks.instruction.bertscore import BertScorer
from tasks.instruction.rouge import rouge_f1
from tasks.instruction.task import exact_match


@pytest.mark.parametrize(
    ("response", "reference", "rouge1", "rouge_l"),
    [
        ("b a c", "a b c", 1, 2 / 3),
        ("Добар дан, свете!", "добар дан", 0.8, 0.8),
        ("kuća", "kuča", 0, 0),  # the stock tokenizer reads both as "ku a"
        ("cafe\u0301 STRASSE", "café straße", 1, 1),
        ("我爱猫。", "我爱狗", 2 / 3, 2 / 3),
        ("iPhoneを買う", "iphone を 売る", 0.5, 0.5),
        ("नमस्ते दुनिया", "नमस्ते", 2 / 3, 2 / 3),
        ("مرحبا بالعالم", "بالعالم مرحبا", 1, 0.5),
        ("", "a", 0, 0),
    ],
)
def test_rouge_by_hand_in_many_scripts(response, reference, rouge1, rouge_l):
    assert rouge_f1("rouge1", [response], [reference]) == [pytest.approx(rouge1)]
    assert rouge_f1("rougeL", [response], [reference]) == [pytest.approx(rouge_l)]


@given(st.text("abC1 ,.-'", max_size=30), st.text("abC1 ,.-'", max_size=30))
def test_on_ascii_rouge_equals_the_stock_library(response, reference):
    for kind, score in RougeScorer(["rouge1", "rougeL"]).score(reference, response).items():
        assert rouge_f1(kind, [response], [reference]) == [score.fmeasure]


@pytest.fixture(scope="module")
def encoder(tmp_path_factory):
    folder = tmp_path_factory.getbasetemp() / "encoder"
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    vocabulary = {word: number for number, word in enumerate(words)}
    BertTokenizer(vocab=vocabulary, model_max_length=32).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = BertConfig(vocab_size=len(words), num_hidden_layers=3, initializer_range=0.3, **sizes)
    BertModel(config).save_pretrained(folder)
    return str(folder)


def test_bertscore_equals_the_authors_package(encoder):
    responses, references = ["a b c d e f", "g", "a b", "c " * 50], ["b", "g h a a", "a b", "c d"]
    expected = bert_score.score(
        responses, references, model_type=encoder, num_layers=2, batch_size=1, nthreads=0
    )[2]
    assert BertScorer(encoder, 2).f1(responses, references) == pytest.approx(expected, abs=1e-5)


def test_bertscore_of_an_empty_response_is_zero(encoder, recipes):
    assert BertScorer(encoder, 2).f1([""], ["a"]) == [0]
    without_special_tokens = str(recipes.encoder)
    assert BertScorer(without_special_tokens, 1).f1([""], ["a"]) == [0]


def test_a_layer_that_the_encoder_lacks_is_refused(encoder):
    with pytest.raises(InputError, match="only 3 layers"):
        BertScorer(encoder, 9).check()


@pytest.mark.parametrize(
    ("response", "reference", "expected"),
    [
        (" 12\N{NO-BREAK SPACE}ml\n", "12 ml", 1),
        ("mac\N{COMBINING CEDILLA}a", "maça", 1),
        ("12 Mg", "12 mg", 0),
        ("1.5", "15", 0),
        ("It is 12 ml", "12 ml", 0),
    ],
)
def test_an_exact_match_forgives_only_what_a_reader_cannot_see(response, reference, expected):
    assert exact_match(response, reference) == expected
