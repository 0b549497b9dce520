from fedsmear.cli.main import main

raise SystemExit(main())
