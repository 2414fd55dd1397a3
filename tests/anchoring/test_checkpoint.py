from base64 import b64encode

import pytest

from execproof.anchoring.checkpoint import (
    Checkpoint,
    parse_checkpoint,
    sign_checkpoint,
    verifier_key,
    verify_checkpoint,
)
from execproof.anchoring.notes import Verifier, split_note
from execproof.schemas.errors import EvidenceError, InputError
from execproof.schemas.keys import SigningKey

KEY, OTHER_KEY = SigningKey(b"k" * 32), SigningKey(b"o" * 32)
CHECKPOINT = Checkpoint("example.com/log", 12, bytes(range(32)))
NOTE = sign_checkpoint(CHECKPOINT, KEY)
STRANGERS_LINE = f"\u2014 example.com/witness {b64encode(bytes(76)).decode()}\n"


def verify(note, **options):
    return verify_checkpoint(note, CHECKPOINT.origin, [OTHER_KEY.public, KEY.public], **options)


def test_the_signed_note_vector_of_the_specification():
    verifier = Verifier.parse("example.com/foo+530d903a+AekyeRrm56hApGFkyQR4ZCbV54Id2LKaANYcrnKv3U2k")
    text, [signature] = split_note(
        "This is an example message.\n\n\u2014 example.com/foo Uw2QOkn8srV1yJGh2VYRlL1Tnagv1YEq6TfXppzi2ONnc"
        "AlTgK7Ztg1ERYNZXsYjOBH3mFXmRKuwHjG1Yu72IneyaQM=\n"
    )
    assert verifier.is_named_in(signature)
    verifier.key.verify(signature.value, text.encode())


def test_a_signed_checkpoint_verifies():
    assert verify(NOTE) == parse_checkpoint(NOTE) == CHECKPOINT
    assert Verifier.parse(verifier_key(CHECKPOINT.origin, KEY.public)).key.raw == KEY.public.raw


def test_changing_or_removing_any_character_fails():
    for place, character in enumerate(NOTE):
        for replacement in ["", chr(ord(character) ^ 1), character * 2]:
            with pytest.raises(EvidenceError):
                verify(NOTE[:place] + replacement + NOTE[place + 1 :])


def test_another_key_or_log_is_refused():
    with pytest.raises(EvidenceError, match="not signed by a trusted"):
        verify_checkpoint(NOTE, CHECKPOINT.origin, [OTHER_KEY.public])
    with pytest.raises(EvidenceError, match="is of log"):
        verify_checkpoint(NOTE, "example.com/other", [KEY.public])


def test_unknown_signatures_are_skipped_unless_the_log_must_be_the_sole_signer():
    assert verify(NOTE + STRANGERS_LINE * 16) == verify(NOTE, sole=True)
    with pytest.raises(EvidenceError, match="besides"):
        verify(NOTE + STRANGERS_LINE, sole=True)


def test_a_wrong_signature_by_a_known_key_fails_even_beside_a_right_one():
    wrong = sign_checkpoint(CHECKPOINT._replace(size=13), OTHER_KEY).partition("\n\n")[2]
    with pytest.raises(EvidenceError, match="signature is not"):
        verify(NOTE + wrong)


@pytest.mark.parametrize(
    "note",
    [
        *(NOTE.replace("\n12\n", f"\n{size}\n") for size in ["012", "+12", "-1", "\u0661", 2**63]),
        NOTE.replace("\n\n", "\nextension\n\n"),
        NOTE.replace("\n", "\r\n"),
        NOTE + STRANGERS_LINE * 100,
        "x" * 200_000 + NOTE,
        "\ud800" + NOTE,
    ],
    ids=lambda note: ascii(note[14:24]),
)
def test_other_spellings_and_oversized_notes_are_refused(note):
    with pytest.raises(EvidenceError):
        parse_checkpoint(note)


@pytest.mark.parametrize("origin", ["", "two words", "a+b", "a\nb"])
def test_an_origin_that_cannot_name_a_key_is_never_signed(origin):
    with pytest.raises(InputError):
        sign_checkpoint(CHECKPOINT._replace(origin=origin), KEY)
