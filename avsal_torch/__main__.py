from avsal_torch.cli import run_program

raise SystemExit(run_program())
