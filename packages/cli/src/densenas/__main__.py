from densenas.cli.main import densenas

if __name__ == "__main__":
    densenas(prog_name="densenas")
