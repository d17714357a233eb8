"""`advfast audit`."""

import json
from typing import Annotated, Any

from typer import Argument

from advfast.cli.options import Json, options_from
from advfast.settings.audit import AuditSettings
from advfast.settings.transfer import MODEL


@options_from(AuditSettings)
def audit(
    model: Annotated[str, Argument(help=f"A {MODEL}.")], as_json: Json = False, **options: Any
) -> None:
    """Print a model's robust accuracy: the share of images on which every attack fails."""
    import advfast
    from advfast.report.audit import audit_text

    result = advfast.audit(model, **options)
    print(json.dumps(result.as_dict(), indent=2) if as_json else audit_text(result))
