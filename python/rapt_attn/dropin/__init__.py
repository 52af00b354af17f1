"""Other attention libraries' interfaces, translated to Rapt's."""
