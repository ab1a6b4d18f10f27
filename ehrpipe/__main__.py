from ehrpipe.cli import main

main()
