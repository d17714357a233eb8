"""The settings of `advfast.audit`."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from advfast.eps import check_eps
from advfast.settings.base import AnyCase, CallSettings, Commas, Count, Fraction, about
from advfast.settings.training import CheckpointEvery, Precision
from advfast.settings.transfer import MODEL, ImageSettings

MAX_BUDGETS, MAX_DRAWS = 100, 1000


class AuditSettings(CallSettings, ImageSettings):
    eps: Annotated[
        Commas[Annotated[Fraction, Field(gt=0)]],
        about("The budget, with images in [0, 1]. Several, by commas, give a curve."),
    ] = [8 / 255]
    norm: Annotated[Literal["linf", "l2"], AnyCase, about("What eps limits.")] = "linf"
    schedule: Annotated[
        Literal["fast", "full"],
        AnyCase,
        about("fast spends its effort on images near the edge; full is AutoAttack's, on all."),
    ] = "fast"
    attacks: Annotated[Any, about("Trained runs or other attacks to try first, by commas.")] = ()
    surrogates: Annotated[Any, about(f"Models whose gradients to try too, each a {MODEL}.")] = ()
    draws: Annotated[
        Count, about("Calls of a random model for a step; a score takes 4x as many.", le=MAX_DRAWS)
    ] = 8
    max_images: Annotated[Count | None, about("Audit a seeded subset of this size.")] = None
    check_accuracy: Annotated[
        bool, about("Refuse a model that is near chance, or fits other labels or preprocessing.")
    ] = True
    precision: Annotated[
        Precision, about("Of the first searches. auto is bf16 where that agrees with fp32.")
    ] = "auto"
    out: Annotated[
        Path | None, about("Folder for the result and the images. An unfinished one is resumed.")
    ] = None
    keep_images: Annotated[bool, about("Keep the adversarial images, 4 bytes a value.")] = True
    checkpoint_every: CheckpointEvery = 60.0

    @model_validator(mode="after")
    def _budgets_fit_the_norm(self) -> Self:
        if self.norm == "linf":
            check_eps(max(self.eps))
        elif "eps" not in self.model_fields_set:
            raise ValueError("l2 needs an eps, such as 0.5 for CIFAR-10 or 3 for ImageNet")
        if len(self.eps) > MAX_BUDGETS:
            raise ValueError(f"a curve may have {MAX_BUDGETS} budgets, not {len(self.eps):,}")
        return self
