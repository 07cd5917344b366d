from kvresume.cli import app

app(prog_name="kvresume")
