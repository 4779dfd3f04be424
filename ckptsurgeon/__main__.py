from ckptsurgeon.cli import main

main(prog_name="ckptsurgeon")
