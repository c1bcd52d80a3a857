from minirlhf.commands import main

main()
