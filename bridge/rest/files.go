package rest

func (s *server) fileRoutes() {}
