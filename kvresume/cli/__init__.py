"""The ``kvresume`` command."""

import typer

from kvresume.cli import bench, doctor, serve, simulate, status, store, verify

app = typer.Typer(
    help="Resume agents' conversations on vLLM from checkpoints in LMCache storage.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
app.command(context_settings={"allow_extra_args": True, "allow_interspersed_args": False})(
    serve.serve
)
app.command(context_settings={"ignore_unknown_options": True})(doctor.doctor)
for command in (
    *(status.status, status.explain, serve.models, verify.verify),
    *(bench.bench, simulate.simulate, bench.demo),
):
    app.command()(command)
app.add_typer(store.app, name="store")
