from specgui.cli.main import main

main()
