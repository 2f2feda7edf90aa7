"""Open a page on this machine for trying a run. Nothing is shared or reported."""

import os
from collections.abc import Sequence

from guessgym_cli import options


def run(argv: Sequence[str]) -> None:
    """Serve the page."""
    parser = options.new_parser("demo", __doc__)
    parser.add_argument("run", metavar="RUN", help="a run folder, or the export of one with labels")
    parser.add_argument("--port", type=options.at_least(1), help="by default a free one from 7860")
    options.add_trust(parser)
    options.add_device(parser)
    args = parser.parse_args(argv)
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"  # Gradio reads it when it is imported.

    from guessgym_train.demo.page import serve

    serve(args.run, args.port, args.device, args.trust)
