
BoutputJ†94;î8w:u:l9U86: