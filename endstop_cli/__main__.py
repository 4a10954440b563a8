from endstop_cli.main import main

main()
